"""PATE-GAN: the generator's opponent is a student, who only hears the noisy votes of teachers."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Objective
from firebrick.models.blocks.adversarial import called_fake, called_real
from firebrick.models.options import Share, require
from firebrick.models.sizes import Axes, free
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import mlp


@dataclass(frozen=True, kw_only=True)
class PATEGANOptions(TableOptions):
    latent: int
    widths: tuple[int, ...]  # the generator's and the student's
    teachers: int
    teacher_width: int
    teacher_rows: int  # in each one's batch
    vote_noise: float  # the scale of the Laplace noise on a count of votes
    blur: float = 0.4  # the deviation of the noise on every row that a discriminator sees
    teacher_steps: int = 5
    student_steps: int = 5
    lr: float = 1e-3  # the student's
    # The others' rates, as its multiples. A generator that outruns the student collapses.
    teacher_pace: float = 10.0
    generator_pace: float = 0.1
    betas: tuple[Share, ...] = (0.5, 0.9)


class Teachers(nn.Module):
    """Discriminators of one hidden layer, side by side, which share nothing."""

    def __init__(self, count: int, inputs: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.empty(count, inputs, width))
        self.hidden_bias = nn.Parameter(torch.empty(count, 1, width))
        self.head = nn.Parameter(torch.empty(count, 1, width))
        self.head_bias = nn.Parameter(torch.empty(count, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _, inputs, width = self.hidden.shape
        for weight, fan in zip(self.parameters(), (inputs, inputs, width, width), strict=True):
            nn.init.uniform_(weight, -(fan**-0.5), fan**-0.5)

    def forward(self, rows: Tensor) -> Tensor:
        """Logits as [teacher, row], of the same rows for all, or of each one's own."""
        return ((rows @ self.hidden + self.hidden_bias).relu() * self.head).sum(2) + self.head_bias


class PATEGAN(TableModel[PATEGANOptions]):
    """Jordon, Yoon and van der Schaar, 2019, "PATE-GAN: Generating Synthetic Data with Differential
    Privacy Guarantees", ICLR 2019.
    """

    scaling = "range"
    batching = "teachers"
    presets = {
        "paper": PATEGANOptions(
            batch_size=64,
            latent=32,
            widths=(128, 128),
            teachers=1000,
            teacher_width=16,
            teacher_rows=16,
            vote_noise=1000.0,
        ),
        "tiny": PATEGANOptions(
            batch_size=32,
            latent=4,
            widths=(16,),
            teachers=5,
            teacher_width=8,
            teacher_rows=16,
            vote_noise=0.5,
            lr=2e-2,
            teacher_pace=0.5,
            generator_pace=0.2,
        ),
    }

    def __init__(self, options: PATEGANOptions) -> None:
        super().__init__(options)
        require(options.vote_noise > 0, "vote_noise is 0; it must be above that.")
        width = self.slots.width
        self.generator = mlp(options.latent, options.widths, width)
        self.student = mlp(width, options.widths, 1)
        self.teachers = Teachers(options.teachers, width, options.teacher_width)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The student only learns near fake rows, so the first are spread out."""
        *hidden, last = (each for each in self.generator.parameters() if each.ndim == 2)
        for weight in hidden:
            nn.init.kaiming_normal_(weight)
        nn.init.kaiming_normal_(last, nonlinearity="linear")

    def phases(self) -> list[list[Update]]:
        teachers = Update("teachers", PATEGAN.teachers_loss, [self.teachers])
        student = Update("student", PATEGAN.student_loss, [self.student])
        generator = Update("generator", PATEGAN.generator_loss, [self.generator])
        options = self.options
        return [
            [teachers] * options.teacher_steps + [student] * options.student_steps + [generator]
        ]

    def objective_of(self, update: Update, batch: dict[str, Tensor]) -> Objective:
        objective, options = super().objective_of(update, batch), self.options
        paces = {"teachers": options.teacher_pace, "generator": options.generator_pace}
        objective.optimizer.param_groups[0]["lr"] *= paces.get(update.name, 1.0)
        # One norm over all the teachers would let a row reach each of them.
        return replace(objective, clip_norm=None) if update.name == "teachers" else objective

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [self.options.latent], "gumbel": [self.slots.width]}

    def free_axes(self) -> dict[str, Axes]:
        return {"shares": {0: None, 1: free("teacher_rows", self.options.teacher_rows)}}

    def example_batch(self) -> dict[str, Tensor]:
        options = self.options
        laplace = torch.distributions.Laplace(0.0, options.vote_noise)
        real, fake = laplace.sample((2, options.batch_size))
        shares = self.example_rows(options.teachers, options.teacher_rows)
        return super().example_batch() | {"shares": shares, "vote_noise": real - fake}

    def forward(self, noise: Tensor, gumbel: Tensor) -> Results:
        return {"rows": self.slots.activated(self.generator(noise), gumbel)}

    def teachers_loss(self, shares: Tensor) -> Tensor:
        fake = self.fake_rows().detach()[: shares.shape[1]]
        real, fake = self._blurred(shares), self._blurred(fake)
        return called_real(self.teachers(real)) + called_fake(self.teachers(fake))

    def student_loss(self, vote_noise: Tensor) -> Tensor:
        with torch.no_grad():
            fake = self._blurred(self.fake_rows(beside=vote_noise))
            margins = 2 * (self.teachers(fake) > 0).sum(0) - self.options.teachers
        is_real = (margins + vote_noise > 0).to(fake.dtype)
        return F.binary_cross_entropy_with_logits(self.student(fake)[:, 0], is_real)

    def generator_loss(self) -> Tensor:
        return called_real(self.student(self._blurred(self.fake_rows())))

    def _blurred(self, rows: Tensor) -> Tensor:
        """Without it, good teachers would call every row fake, and so teach nothing."""
        return rows + self.options.blur * torch.randn_like(rows)
