"""The diffusion models and samplers give diffusers' results from the same weights."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import firebrick
from firebrick.models.diffusion.stages import as_images
from firebrick.models.diffusion.tokens import patches
from firebrick.runtime.tasks.noise import NoiseSchedule
from firebrick.runtime.tasks.sampling import denoise

pytestmark = pytest.mark.slow
LEVELS = {"widths": [8, 16], "layers": 2, "attention_levels": [0], "image_size": [8, 12]}
THEIR_LEVELS = {
    "in_channels": 2,
    "block_out_channels": (8, 16),
    "norm_num_groups": 2,
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
}
DOWN, UP = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
TEXT = {"joint_attention_dim": 8, "pooled_projection_dim": 6}
# No output depends on a key's bias, nor on the text's queries in MM-DiT's last block.
IDLE = r"(attention|attentions\.0)\.to_k\.bias|1\.attn\.(add_q_proj|norm_added_q)"
DIT_NAMES = {
    r"^transformer_blocks\.0\.norm1\.emb\.timestep_embedder": "time",
    r"^transformer_blocks\.0\.norm1\.emb\.class_embedder\.embedding_table": "labels",
    r"^transformer_blocks": "layers",
    r"norm1\.linear|^proj_out_1": "modulation.linear",
    r"attn1": "attention",
    r"\.ff\.": ".mlp.",
    r"^pos_embed\.proj": "patches",
    r"^proj_out_2": "head",
}


@pytest.fixture(scope="module")
def diffusers():
    import diffusers

    return diffusers


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def shaken(module):
    """A weight that starts at zero or one would hide a fault."""
    for parameter in module.parameters():
        parameter += torch.randn_like(parameter) / 10
    return module.eval()


def ours(name, state=None, **options):
    recipe = firebrick.models.recipe(name, batch_size=3, **options)
    if state is not None:
        missing, unused = recipe.model.load_state_dict(state, strict=False)
        assert missing == [key for key in unused if not re.search(IDLE, key)] == []
    return recipe.model.eval(), recipe.inputs


def assert_same(actual, expected):
    assert expected.std() > 0.05
    np.testing.assert_allclose(actual, expected, 1e-4, 1e-4 * float(expected.std()))


def their_unet(diffusers, **changes):
    blocks = {"down_block_types": DOWN, "up_block_types": UP, "out_channels": 2}
    return shaken(diffusers.UNet2DConditionModel(**THEIR_LEVELS, **blocks, **changes))


@pytest.mark.parametrize("linear", [False, True])
def test_unet(diffusers, linear):
    theirs = their_unet(diffusers, use_linear_projection=linear, num_class_embeds=4)
    model, x = ours("unet", theirs.state_dict(), **LEVELS, linear_projections=linear, classes=3)
    assert_same(model(**x), theirs(x["sample"], x["timestep"], x["text"], x["labels"]).sample)


def test_a_saved_unet_builds_into_a_brick_that_samples_as_diffusers_does(diffusers, tmp_path):
    (theirs := their_unet(diffusers, layers_per_block=1)).save_pretrained(tmp_path)
    made = firebrick.models.recipe("unet", meta=True, **LEVELS | {"layers": 1}, batch_size=2)
    made = replace(made, train=None, weights=tmp_path / "diffusion_pytorch_model.safetensors")
    path = firebrick.build(made, tmp_path / "unet.brick", check=False, golden=False)
    noise, (text, empty) = torch.randn(1, 2, 8, 12), torch.randn(2, 1, 3, 8)

    def guided(sample, timestep):
        plain, prompted = (theirs(sample, timestep, each).sample for each in (empty, text))
        return plain + 3 * (prompted - plain)

    scheduler = diffusers.DDIMScheduler(clip_sample=False, timestep_spacing="trailing")
    diffuser = firebrick.Diffuser(firebrick.load(path, threads=1))
    drawn = diffuser.sample(noise=noise, text=text, negative={"text": empty}, guidance=3, steps=5)
    scheduler.set_timesteps(5)
    assert_same(drawn, their_loop(scheduler, guided, noise))


def test_controlnet(diffusers):
    hints = {"conditioning_channels": 1, "conditioning_embedding_out_channels": (4, 6)}
    unet = their_unet(diffusers)
    control = shaken(diffusers.ControlNetModel(**THEIR_LEVELS, down_block_types=DOWN, **hints))
    state = torch.nn.ModuleDict({"unet": unet, "controlnet": control}).state_dict()
    model, x = ours("controlnet", state, **LEVELS, hint_widths=[4, 6])
    given = x["sample"], x["timestep"], x["text"]
    down, middle = control(*given, x["hint"], return_dict=False)
    changes = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
    assert_same(model(**x), unet(*given, **changes).sample)


def test_video_unet(diffusers):
    down, up = (tuple(name.replace("2D", "3D") for name in names) for names in (DOWN, UP))
    blocks = {"down_block_types": down, "up_block_types": up, "out_channels": 2}
    theirs = shaken(diffusers.UNet3DConditionModel(**THEIR_LEVELS, **blocks))
    model, x = ours("video-unet", theirs.state_dict(), **LEVELS, heads=8, head_width=2)
    assert_same(model(**x), theirs(x["sample"], x["timestep"], x["text"]).sample)


CODER = {
    "in_channels": 2,
    "out_channels": 2,
    "latent_channels": 2,
    "layers_per_block": 2,
    "block_out_channels": (32, 64),
    "down_block_types": ["DownEncoderBlock2D"] * 2,
}
OUR_CODER = {"widths": [32, 64], "layers": 2, "groups": 32, "image_size": [8, 12]}


def test_vae(diffusers):
    theirs = shaken(diffusers.AutoencoderKL(**CODER, up_block_types=["UpDecoderBlock2D"] * 2))
    model, (x,) = ours("vae", theirs.state_dict(), **OUR_CODER)
    assert_same(model(x), theirs(x).sample)
    posterior, generator = theirs.encode(x).latent_dist, torch.Generator().manual_seed(1)
    torch.manual_seed(1)
    codes, divergence = model.draw(x)
    assert_same(codes, posterior.sample(generator))
    np.testing.assert_allclose(divergence.sum((1, 2, 3)), posterior.kl(), 1e-4)


def test_temporal_vae(diffusers):
    theirs = shaken(diffusers.AutoencoderKLTemporalDecoder(**CODER))
    model, (x,) = ours("temporal-vae", theirs.state_dict(), **OUR_CODER)
    assert_same(as_images(model(x)), theirs(as_images(x), num_frames=3).sample)


@pytest.mark.parametrize("name", ["dit", "sit"])
def test_dit(diffusers, name):
    sizes = {"in_channels": 2, "sample_size": 6, "num_embeds_ada_norm": 3, "norm_eps": 1e-6}
    theirs = shaken(diffusers.DiTTransformer2DModel(**HEADS, **sizes))
    # The paper has one embedding of the conditions, and diffusers a copy in each block.
    first, second = (block.norm1.emb for block in theirs.transformer_blocks)
    second.load_state_dict(first.state_dict())
    state = {}
    for key, tensor in theirs.state_dict().items():
        for pattern, replacement in DIT_NAMES.items():
            key = re.sub(pattern, replacement, key)
        state |= {} if ".emb." in key else {key: tensor.flatten(1) if tensor.ndim > 2 else tensor}
    model, x = ours(name, state, image_size=6)
    assert_same(model(**x), theirs(x["sample"], x["timestep"], x["labels"]).sample)


@pytest.mark.parametrize("norm", [None, "rms_norm"])
def test_mmdit(diffusers, norm):
    sizes = {"in_channels": 2, "out_channels": 2, "sample_size": 6, "pos_embed_max_size": 16}
    sizes |= {"caption_projection_dim": 16, "qk_norm": norm}
    theirs = shaken(diffusers.SD3Transformer2DModel(**HEADS, **TEXT, **sizes))
    options = {"image_size": [6, 8], "query_key_norm": bool(norm)}
    assert_same(ours("mmdit", **options)[0].pos_embed.pos_embed, theirs.pos_embed.pos_embed)
    model, x = ours("mmdit", theirs.state_dict(), **options)
    assert_same(model(**x), theirs(x["sample"], x["text"], x["pooled"], x["timestep"]).sample)


@pytest.mark.parametrize("distilled", [False, True])
def test_flux(diffusers, distilled):
    sizes = {"in_channels": 8, "num_single_layers": 2, "axes_dims_rope": (4, 2, 2)}
    theirs = diffusers.FluxTransformer2DModel(**HEADS, **TEXT, **sizes, guidance_embeds=distilled)
    options = {"layers": 2, "single_layers": 2, "image_size": [6, 8], "distilled": distilled}
    model, x = ours("flux", shaken(theirs).state_dict(), **options)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(3.0), torch.arange(4.0))
    given = patches(x["sample"], 2), x["text"], x["pooled"], x["timestep"] / 1000
    expected = theirs(*given, places, torch.zeros(3, 3), x.get("distilled_guidance")).sample
    assert_same(patches(model(**x), 2), expected)


def network(sample, timestep):
    return torch.tanh(sample.roll(1, -1) + timestep / 700) / 3 + sample / 2


def their_loop(scheduler, model, noise, **options):
    sample = noise * getattr(scheduler, "init_noise_sigma", 1)
    for timestep in scheduler.timesteps:
        scale = getattr(scheduler, "scale_model_input", lambda x, _: x)
        prediction = model(scale(sample, timestep), timestep)
        sample = scheduler.step(prediction, timestep, sample, **options).prev_sample
    return sample


class TorchDraws:
    def standard_normal(self, shape, dtype):
        return torch.randn(shape).numpy()


def assert_same_samples(scheduler, schedule, their_options=None, **options):
    def predict(sample, timestep):
        return network(torch.from_numpy(sample), timestep).numpy()

    noise, steps = torch.randn(3, 2, 5), len(scheduler.timesteps)
    with torch.random.fork_rng():
        drawn = denoise(predict, noise.numpy(), schedule, TorchDraws(), steps=steps, **options)
    assert_same(drawn, their_loop(scheduler, network, noise, **their_options or {}))


DDPMS = [
    (NoiseSchedule(), {}),
    (NoiseSchedule(prediction="clean"), {"prediction_type": "sample"}),
    (
        NoiseSchedule(curve="scaled-linear", first_beta=0.00085, last_beta=0.012),
        {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
    ),
    (NoiseSchedule(prediction="velocity"), {"prediction_type": "v_prediction"}),
]
# Its first sigma is 20,291, which diffusers' Euler steps cancel in float32, so only DDIM takes it.
COSINE = (
    NoiseSchedule(curve="cosine", prediction="velocity"),
    {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "v_prediction"},
)


@pytest.mark.parametrize(("schedule", "config"), [*DDPMS, COSINE])
@pytest.mark.parametrize(("spacing", "steps"), [("leading", 13), ("trailing", 20)])
@pytest.mark.parametrize(("eta", "clip"), [(0, None), (0.7, 1)])
def test_ddim(diffusers, schedule, config, spacing, steps, eta, clip):
    scheduler = diffusers.DDIMScheduler(**config, timestep_spacing=spacing, clip_sample=bool(clip))
    scheduler.set_timesteps(steps)
    assert_same_samples(scheduler, schedule, {"eta": eta}, spacing=spacing, eta=eta, clip=clip)


def test_ddim_with_an_eta_of_one_is_ddpm(diffusers):
    scheduler = diffusers.DDPMScheduler(50, beta_end=0.2, clip_sample=False)
    assert_same_samples(scheduler, NoiseSchedule(timesteps=50, last_beta=0.2), eta=1)


@pytest.mark.parametrize(("schedule", "config"), DDPMS)
@pytest.mark.parametrize("spacing", ["leading", "linspace", "trailing"])
def test_euler(diffusers, schedule, config, spacing):
    scheduler = diffusers.EulerDiscreteScheduler(**config, timestep_spacing=spacing)
    scheduler.set_timesteps(13)
    assert_same_samples(scheduler, schedule, sampler="euler", spacing=spacing)


@pytest.mark.parametrize(("shift", "spacing"), [(3, "trailing"), (1, "linspace")])
def test_euler_on_a_flow(diffusers, shift, spacing):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(13, sigmas=np.arange(13, 0, -1) / 13 if shift > 1 else None)
    schedule = NoiseSchedule(curve="flow", prediction="velocity", shift=shift)
    assert_same_samples(scheduler, schedule, sampler="euler", spacing=spacing)
