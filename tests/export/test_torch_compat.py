"""What Firebrick relies on in torch's private names. On a new torch, run this file first."""

import ast
import logging
import re
import runpy
import sys
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import firebrick
from firebrick.export import torch_compat as compat

aten = torch.ops.aten


class Ops(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op)
        return op(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


def fake(*shape):
    mode = compat.FakeTensorMode()
    return compat.FakeTensor(mode, torch.empty(shape, device="meta"), torch.device("cpu"))


def test_pytrees_flatten_and_rebuild_nested_arguments():
    tree = {"a": [1, 2.0], "b": (3,)}
    leaves, structure = compat.tree_flatten(tree)
    assert leaves == compat.tree_leaves(tree) == [1, 2.0, 3]
    assert compat.tree_unflatten(leaves, structure) == tree
    assert compat.tree_map(str, tree) == {"a": ["1", "2.0"], "b": ("3",)}
    assert compat.tree_map_only(int, str, tree) == {"a": ["1", 2.0], "b": ("3",)}
    paths, _ = compat.tree_flatten_with_path(tree)
    assert [compat.keystr(path) for path, _ in paths] == ["['a'][0]", "['a'][1]", "['b'][0]"]


def test_ops_are_overloads_in_packets():
    assert compat.aten.add is aten.add
    assert isinstance(aten.add, compat.OpOverloadPacket)
    assert isinstance(aten.add.Tensor, compat.OpOverload)


def test_a_custom_op_has_an_overload_behind_it():
    @torch.library.custom_op("compat_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert compat.as_op(twice) is torch.ops.compat_test.twice.default
    assert compat.as_op(aten.add) is aten.add


def test_a_schema_says_what_an_op_writes_and_views():
    writer, view = compat.schema_of(aten.add_.Tensor), compat.schema_of(aten.t.default)
    assert writer.is_mutable and writer.arguments[0].alias_info.is_write
    assert [argument.name for argument in writer.arguments] == ["self", "other", "alpha"]
    assert not view.is_mutable and view.returns[0].alias_info
    assert str(view.returns[0].type) == "Tensor"


def test_composite_ops_can_be_told_from_those_with_kernels():
    assert compat.can_decompose(aten.linear.default) and not compat.can_decompose(aten.mm.default)
    assert compat.has_kernel("aten::mm", "CPU") and not compat.has_kernel("aten::linear", "CPU")


def test_torchs_decompositions_are_listed_by_overload():
    x = torch.randn(5)
    torch.testing.assert_close(compat.decomposition_table[aten.silu.default](x), F.silu(x))


def test_the_suggested_memory_format_follows_the_strides():
    image = torch.empty(2, 3, 4, 5)
    for layout in torch.contiguous_format, torch.channels_last:
        assert compat.suggest_memory_format(image.to(memory_format=layout)) == layout


def test_reductions_have_atens_codes():
    assert [compat.reduction_code(name) for name in ("none", "mean", "sum")] == [0, 1, 2]


def test_safe_softmax_gives_zeros_for_a_masked_row():
    scores = torch.tensor([[0.0, 0.0], [-torch.inf, -torch.inf]])
    assert compat.safe_softmax(scores, -1).tolist() == [[0.5, 0.5], [0, 0]]


def test_a_function_mode_sees_the_functions_that_are_overridden():
    x, offsets = torch.ones(4, 8), torch.tensor([1, 4], dtype=torch.int32)
    with Functions() as mode:
        packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2), [3, 1])
        nn.utils.rnn.pad_packed_sequence(packed)
        F.grouped_mm(x, torch.ones(2, 8, 8), offs=offsets)
    assert compat.pack_padded in mode.seen
    assert compat.pad_packed in mode.seen
    assert compat.grouped_mm in mode.seen


def test_the_binding_of_a_resize_takes_sizes_and_scales():
    image = torch.randn(1, 1, 2, 2)
    resized = compat.nn_binding("upsample_nearest2d")(image, [4, 4], None)
    assert torch.equal(resized, F.interpolate(image, size=4))


def test_foreach_ops_are_found_by_name():
    assert compat.foreach_ops()["add_"] == (torch._foreach_add_, aten._foreach_add_)


def test_a_dispatch_mode_sees_ops_unless_it_is_turned_off():
    x = torch.ones(2)
    with Ops() as mode:
        assert isinstance(mode, compat.TorchDispatchMode)
        assert compat.dispatch_modes() == [mode] and compat.dispatch_mode_count() == 1
        x.sin()
        for off in compat.no_dispatch, compat.no_dispatch_modes, compat.native_kernels:
            with off():
                x.cos()
    assert mode.seen == [aten.sin.default]


def test_function_modes_form_a_stack_that_can_be_turned_off():
    x, mode = torch.ones(2), Functions()
    compat.push_function_mode(mode)
    try:
        assert compat.function_modes() == [mode] and compat.function_mode_count() == 1
        torch.sin(x)
        with compat.no_function_modes():
            torch.cos(x)
    finally:
        assert compat.pop_function_mode() is mode
    assert mode.seen == [torch.sin]


def test_the_python_dispatcher_replaces_a_resize_by_its_formula():
    image, resize = torch.ones(1, 1, 2, 2), aten.upsample_bilinear2d.default
    with compat.enable_python_dispatcher():
        with Ops() as formula:
            F.interpolate(image, size=4, mode="bilinear")
        with compat.no_python_dispatcher(), Ops() as kernel:
            F.interpolate(image, size=4, mode="bilinear")
    assert resize in kernel.seen and resize not in formula.seen


def test_a_tracer_runs_below_other_modes_and_hides_an_outer_tracer():
    order = []

    class Tracer(compat.TracerMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            order.append((self, list(above.seen)))
            return op(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Ops() as above, Tracer() as outer:
        with Tracer() as inner:
            assert compat.active_tracer() is inner
            x.sin()
        assert compat.active_tracer() is outer
    assert compat.active_tracer() is None
    assert order == [(inner, [aten.sin.default])]


def test_a_redispatched_function_shows_the_mode_what_it_calls():
    class Inside(Functions):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function not in (F.multi_head_attention_forward, torch.autograd.grad):
                return super().__torch_function__(function, types, args, kwargs)
            with self:
                return compat.redispatch(function, types, args, kwargs)

    x, attention = torch.ones(2, 4, requires_grad=True), nn.MultiheadAttention(4, 1)
    x.register_hook(torch.sin)
    with Inside() as mode:
        torch.autograd.grad(attention(x, x, x)[0].sum(), x)
    assert F.linear in mode.seen and torch.sin in mode.seen


def test_linear_cross_entropy_is_found_if_this_torch_has_it():
    if torch.__version__ >= "2.13":
        assert compat.linear_cross_entropy is F.linear_cross_entropy
    else:
        assert isinstance(compat.linear_cross_entropy, compat.Missing)


def test_factory_functions_are_listed():
    assert {torch.zeros, torch.empty, torch.randn, torch.tensor} <= set(compat.factory_functions())
    assert torch.add not in compat.factory_functions()


def test_a_fake_mode_computes_types_with_python_fake_tensors():
    x = fake(2, 3)
    with x.fake_mode:
        assert compat.active_fake_mode() is x.fake_mode
        y = x @ x.T
    assert type(y) is compat.FakeTensor and y.shape == (2, 2) and y.is_cpu and y.constant is None
    assert compat.is_or_wraps_fake(y) and not compat.is_or_wraps_fake(torch.ones(1))


def test_fake_tensors_raise_their_own_errors_for_what_needs_values():
    x = fake(3)
    with pytest.raises(compat.DataDependentOutputException):
        x.sum().item()
    with pytest.raises(compat.DynamicOutputShapeException):
        x.nonzero()
    library = torch.library.Library("compat_test", "FRAGMENT")
    library.define("no_meta(Tensor x) -> Tensor")
    library.impl("no_meta", torch.clone, "CPU")
    with pytest.raises(compat.UnsupportedOperatorException):
        torch.ops.compat_test.no_meta(x)


def test_a_failed_meta_kernel_is_logged_where_a_capture_silences_it(monkeypatch):
    records = []
    monkeypatch.setattr(compat.fake_tensor_log, "filters", [records.append])
    x = fake(2, 3)
    with pytest.raises(RuntimeError):
        aten.mm(x, x)
    assert [record.levelno for record in records if record.exc_info] == [logging.ERROR]


def test_a_wrapped_meta_tensor_is_like_one_from_the_constructor():
    x, factory = fake(2, 3), compat.FakeFactory()
    meta = compat.run_as_meta(aten.t.default, x)
    assert type(meta) is torch.Tensor and meta.is_meta and compat.is_alias_of(meta, x)
    y = factory.wrap(meta, x)
    assert type(y) is type(x) and y.fake_mode is x.fake_mode and vars(y).keys() == vars(x).keys()
    assert y.is_cpu and y.stride() == (1, 3) and (x @ y).shape == (2, 2)


def test_an_unchecked_graph_is_a_valid_graph_that_runs():
    graph = compat.UncheckedGraph()
    node = graph.call_function(aten.neg.default, (graph.placeholder("x"),))
    graph.output(node)
    graph.lint()
    assert len(graph.nodes) == 3
    assert graph.find_nodes(op="call_function", target=aten.neg.default) == [node]
    module = compat.lazy_graph_module(nn.Module(), graph)
    assert fx.Interpreter(module).run(torch.tensor(2)) == -2


def test_a_write_raises_the_version_unless_it_is_preserved():
    x = torch.zeros(2)
    before = compat.version_of(x)
    with compat.preserving_versions((x,)):
        x.add_(1)
    assert compat.version_of(x) == before
    x[0].add_(1)
    assert compat.version_of(x) == before + 1


def test_shared_memory_and_generators_can_be_recognised():
    x = torch.zeros(2)
    assert compat.is_alias_of(x, x[1:]) and not compat.is_alias_of(x, x.clone())
    own, view, other = (compat.identity_of(t.untyped_storage()) for t in (x, x[1:], x.clone()))
    assert own == view != other
    assert compat.identity_of(torch.Generator()) != compat.identity_of(torch.default_generator)


def test_symbolic_zeros_can_be_recognised():
    assert compat.is_zero_tensor(aten._efficientzerotensor([2]))
    assert not compat.is_zero_tensor(torch.zeros(2))


def test_a_wrapper_subclass_gets_its_ops_and_can_pass_for_a_parameter():
    class Wrapper(torch.Tensor):
        __torch_function__ = compat.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(7.0)

    x = compat.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), 0, dtype=torch.float32)
    assert x.stride() == (1, 2) and type(x.sum()) is torch.Tensor and x.sum() == 7
    assert not isinstance(x, nn.Parameter)
    setattr(x, compat.PARAMETER_MARK, True)
    assert isinstance(x, nn.Parameter)


def test_a_tensors_hooks_can_be_read():
    x = torch.ones(1, requires_grad=True)
    assert compat.gradient_hooks_of(x) is None and compat.accumulation_hooks_of(x) is None
    x.register_hook(first := lambda gradient: None)
    x.register_post_accumulate_grad_hook(second := lambda tensor: None)
    assert list(compat.gradient_hooks_of(x).values()) == [first]
    assert list(compat.accumulation_hooks_of(x).values()) == [second]


def test_a_backward_op_can_be_matched_with_its_forward_op():
    numbers = {}

    class Numbering(compat.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            node = compat.running_autograd_node()
            last = compat.next_sequence_number() - 1
            numbers[op] = (bool(node), compat.sequence_number_of(node) if node else last)
            return op(*args, **(kwargs or {}))

    x = torch.ones(2, requires_grad=True)
    with Numbering():
        x.sin().sum().backward()
    is_backward, number = numbers[aten.sin.default]
    assert not is_backward and numbers[aten.cos.default] == (True, number)


def test_the_backward_pass_can_run_under_function_modes():
    x, counts = torch.ones(2, requires_grad=True), []
    x.register_hook(lambda _: counts.append(compat.function_mode_count()))
    with Functions():
        compat.run_backward((3 * x).sum(), torch.tensor(2.0))
    assert counts == [1] and x.grad.tolist() == [6, 6]


def test_saved_tensors_hooks_are_noticed():
    assert not compat.has_saved_tensors_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert compat.has_saved_tensors_hooks()


def test_forward_mode_is_noticed_and_can_be_hidden():
    assert not compat.in_forward_mode()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with compat.outside_forward_mode():
            assert forward_ad.unpack_dual(dual).tangent is None
        assert compat.in_forward_mode()


def test_function_transforms_are_noticed_and_can_be_left():
    seen = []

    def look(x):
        with compat.outside_func_transforms():
            outside = compat.in_func_transform()
        seen.append((compat.in_func_transform(), outside, compat.is_transformed(x)))
        return x

    torch.vmap(look)(look(torch.ones(2)))
    assert seen == [(False, False, False), (True, False, True)]


def test_batched_gradients_are_noticed():
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(compat.is_transformed(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True]


def test_the_arguments_of_a_custom_function_can_be_replaced(monkeypatch):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, gradient: 2 * gradient)

    monkeypatch.setitem(globals(), "double", Double.apply)
    given, replacement = (torch.ones((), requires_grad=True) for _ in range(2))
    with compat.mapping_function_arguments(lambda x: replacement):
        (Double.apply(given) + globals()["double"](given)).backward()
    assert given.grad is None and replacement.grad == 4
    (Double.apply(given) + globals()["double"](given)).backward()
    assert given.grad == 4


def test_a_modules_tables_are_the_ones_that_it_reads():
    norm, new = nn.BatchNorm1d(2), torch.ones(2)
    compat.parameters_of(norm)["weight"] = compat.buffers_of(norm)["running_mean"] = new
    assert norm.weight is new and norm.running_mean is new
    assert vars(norm)[compat.PARAMETERS_KEY]["weight"] is new
    assert vars(norm)[compat.BUFFERS_KEY]["running_mean"] is new
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    compat.set_children(model, {"0": norm})
    assert list(model) == [norm] and compat.children_of(model) == {"0": norm}


def test_a_modules_hooks_and_the_global_ones_can_be_read():
    module, hooks = nn.ReLU(), nn.modules.module
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert list(compat.forward_pre_hooks_of(module).values()) == [print]
    assert list(compat.forward_hooks_of(module).values()) == [repr]
    with hooks.register_module_forward_pre_hook(print), hooks.register_module_forward_hook(repr):
        found = [list(table.values()) for table in compat.global_module_hooks()]
    assert found == [[print], [repr], [], []]


def test_the_running_module_shows_on_the_stack():
    class Caller(nn.Module):
        def forward(self):
            return sys._getframe(1).f_code.co_name, sys._getframe(1).f_locals["self"]

    module = Caller()
    assert module() == (compat.MODULE_CALL, module)


def test_a_script_modules_attributes_can_be_read_and_set():
    module = torch.jit._script.script(nn.Dropout())  # it has no public name since 2.16
    script_object = compat.script_object_of(module)
    script_object.setattr("training", False)
    assert dict(compat.script_attributes(script_object))["training"] is module.training is False


def test_batch_norms_share_a_base_and_check_their_input():
    for kind in nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d:
        assert kind.forward is compat.BatchNorm.forward
    with pytest.raises(ValueError, match="4D"):
        compat.check_batch_norm_input(nn.BatchNorm2d(2), torch.ones(2, 2))


def test_an_rnn_renews_only_its_caches_when_a_weight_is_swapped():
    rnn = nn.RNN(2, 2)
    compat.parameters_of(rnn)["weight_ih_l0"] = torch.ones(2, 2)
    before = dict(vars(rnn))
    rnn(torch.ones(1, 2))
    changed = {key for key, value in vars(rnn).items() if value is not before[key]}
    assert changed == compat.RNN_WEIGHT_CACHES


def test_modules_are_initialised_by_their_reset_methods():
    for module in nn.Linear(2, 2), nn.MultiheadAttention(2, 1):
        weight = next(module.parameters()).detach().zero_()
        next(getattr(module, name) for name in compat.RESET_METHODS if hasattr(module, name))()
        assert weight.all()


def test_a_truncated_normal_can_be_intercepted():
    with compat.wrapping_truncated_normal(lambda draw: lambda x, *bounds, generator: bounds):
        assert nn.init.trunc_normal_(torch.empty(1), 0, 1, -2, 3) == (0, 1, -2, 3)


def test_a_causal_mask_is_detected():
    assert compat.detect_causal_mask(nn.Transformer.generate_square_subsequent_mask(3))
    assert not compat.detect_causal_mask(torch.zeros(3, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_transformers_fused_kernels_can_be_intercepted():
    counts = {}

    def counting(name):
        def wrap(kernel):
            def call(*args, **kwargs):
                counts[name] = len(args)
                return kernel(*args, **kwargs)

            return call

        return wrap

    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.ones(1, 2, 4)
    wrappers = {name: counting(name) for name in ("nest", "layer", "attention")}
    with torch.no_grad(), compat.wrapping_transformer_kernels(**wrappers):
        encoder(x, src_key_padding_mask=torch.tensor([[False, True]]))
        layer.self_attn(x, x, x)
    assert counts == {"nest": 2, "layer": 20, "attention": 13}


def test_an_optimizers_hooks_and_the_global_ones_can_be_read():
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(print)
    optimizer.register_step_post_hook(repr)
    assert compat.step_hooks_of(optimizer) == [print, repr]
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(repr):
        assert {print, repr} <= set(compat.global_step_hooks())


def test_schedulers_mark_their_optimizer_count_steps_and_list_their_parts():
    optimizer, schedulers = torch.optim.SGD([nn.Parameter(torch.ones(1))]), torch.optim.lr_scheduler
    assert not compat.has_had_scheduler(optimizer)
    parts = [schedulers.ConstantLR(optimizer), schedulers.StepLR(optimizer, 2)]
    assert compat.has_had_scheduler(optimizer)
    assert getattr(parts[0], compat.SCHEDULER_STEP_COUNT) == 1
    assert compat.parts_of_scheduler(parts[0]) == []
    assert compat.parts_of_scheduler(schedulers.ChainedScheduler(parts)) == parts
    assert compat.parts_of_scheduler(schedulers.SequentialLR(optimizer, parts, [1])) == parts


# What a user sees when torch lacks a name


def test_a_missing_op_matches_nothing_and_says_what_it_is_when_called():
    op = compat.aten.op_of_another_release.default
    assert isinstance(op, compat.Missing)
    with pytest.raises(firebrick.BuildError) as error:
        op(torch.ones(1))
    assert f"{torch.__version__} lacks aten.op_of_another_release.default" in str(error.value)


def test_a_missing_attribute_is_named_with_its_purpose():
    module = nn.ReLU()
    del vars(module)["_buffers"]
    with pytest.raises(firebrick.BuildError) as error:
        compat.buffers_of(module)
    expected = "lacks Module._buffers, which Firebrick needs to swap a module's buffers"
    assert f"torch {torch.__version__} {expected}" in str(error.value)


def import_again():
    """The names of a second copy of the module."""
    return runpy.run_path(compat.__file__)


def test_a_missing_function_fails_only_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_alias_of")
    is_alias_of = import_again()["is_alias_of"]
    with pytest.raises(firebrick.BuildError, match=r"lacks torch\._C\._is_alias_of, .* share mem"):
        is_alias_of(torch.ones(1), torch.ones(1))


def test_a_missing_class_stops_the_import(monkeypatch):
    monkeypatch.delattr(torch._subclasses.fake_tensor, "FakeTensorMode")
    with pytest.raises(firebrick.BuildError, match=r"'FakeTensorMode' .* to trace on fake tensors"):
        import_again()


def test_symbolic_numbers_ask_their_nodes():
    asked = []

    class Node(compat.SymNode):
        def __init__(self):
            pass

        def bool_(self):
            asked.append(sys._getframe(1).f_code.co_filename)
            return True

    assert torch.SymBool(Node())
    assert set(asked) <= compat.SYMBOL_SOURCES
    assert not compat.ValueRanges(1, 2).is_singleton()
    assert not compat.has_symbolic_layout(fake(2))
    assert any(
        part in compat.suggest_memory_format.__code__.co_filename for part in compat.LAYOUT_SOURCES
    )


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(2), nn.InstanceNorm1d(2)])
def test_norms_validate_their_sizes_in_known_functions(norm):
    with pytest.raises(ValueError, match="more than 1") as caught:
        norm(torch.ones(1, 2, 1))
    assert caught.traceback[-1].frame.code.raw in compat.SIZE_VALIDATIONS


def test_a_view_knows_its_base():
    x = torch.ones(4)
    assert compat.base_of(x[1:]) is x and compat.base_of(x) is None


def test_a_tensor_owns_its_storage_until_it_has_a_view():
    x = torch.ones(4)
    assert compat.owns_storage(x)
    view = x.detach()
    assert not compat.owns_storage(x) and not compat.owns_storage(view)


def test_a_backward_pass_knows_whether_it_keeps_its_graph():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(compat.backward_keeps_graph()))
    (x * 2).backward(retain_graph=True)
    (x * 2).backward()
    assert seen == [True, False]


def test_dynamo_bounds_its_symbolic_integers():
    x, found = torch.ones(3, 4), []
    torch._dynamo.mark_dynamic(x, 0, min=3, max=9)

    def backend(module, examples):
        found.extend(compat.range_of_symbol(n) for n in examples if isinstance(n, torch.SymInt))
        return module

    torch.compile(lambda x: x + 1, backend=backend, dynamic=True)(x)
    assert found == [(3, 9), (2, sys.maxsize)]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does torch use GNU's OpenMP")
def test_worker_threads_end_and_start_again():
    threads, x = torch.get_num_threads(), torch.ones(1 << 20)
    torch.set_num_threads(2)
    try:
        x + x
        before = {each.id for each in psutil.Process().threads()}
        compat.rest_worker_threads()
        assert (x + x).eq(2).all() and torch.get_num_threads() == 2
        assert {each.id for each in psutil.Process().threads()} - before
    finally:
        torch.set_num_threads(threads)


def test_recurrent_layers_are_traced_for_one_backend_only():
    layer, graphs = nn.GRU(2, 2), {"ours": [], "other": []}
    backends = {k: lambda module, _, k=k: graphs[k].append(module) or module for k in graphs}
    with torch._dynamo.config.patch(allow_rnn=False):
        compat.trace_recurrent_layers_for(backends["ours"])
        for backend in backends.values():
            torch._dynamo.reset()
            torch.compile(lambda x: layer(x)[0], backend=backend)(torch.ones(3, 2))
    assert (len(graphs["ours"]), len(graphs["other"])) == (1, 0)


# The rules


def test_a_tensor_counts_its_users_and_those_of_its_memory():
    parameter, gradient = torch.zeros(2, requires_grad=True), torch.zeros(2)
    storage = gradient.untyped_storage()

    def users():
        return compat.use_count_of(gradient), compat.storage_use_count(compat.identity_of(storage))

    own, shared = users()
    parameter.grad, alias = gradient, gradient.detach()
    assert users() == (own + 1, shared + 1) and alias is not gradient
    parameter.register_hook(print)
    hooks = [getattr(parameter, name) for name in compat.GRADIENT_HOOKS]
    assert list(hooks[0].values()) == [print] and not hooks[1]


def test_an_optimizers_hooks_go_into_tables_that_last():
    optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)])
    tables = compat.step_hook_tables(optimizer)
    optimizer.register_step_post_hook(print)
    assert len(tables) == 4 and list(tables[1].values()) == [print]


def test_a_dicts_version_changes_with_each_attribute_that_is_set():
    class Plain:
        pass

    owner, versions = Plain(), set()
    attributes = vars(owner)
    for number in range(200):  # Python specialises the store after a while
        owner.number = number
        versions.add(compat.dict_version(attributes) if compat.dict_version else number)
    assert len(versions) == 200


def test_a_scaler_and_a_scheduler_keep_their_state_under_these_names():
    parameter = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([parameter]), torch.amp.GradScaler("cpu", 4.0)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler.scale(parameter.sum()).backward()
    assert not hasattr(optimizer, compat.OPTIMIZER_HAS_STEPPED)
    scaler.step(optimizer)
    scale, count, waiting = (getattr(scaler, name) for name in compat.SCALER_STATE)
    assert (scale, count, len(waiting)) == (4, 0, 1)
    assert getattr(optimizer, compat.OPTIMIZER_HAS_STEPPED)


def test_every_name_has_a_test():
    module = ast.parse(Path(compat.__file__).read_text())
    defined = set()
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.With):
            for part in ast.walk(node):
                if isinstance(part, ast.alias):
                    defined.add(part.asname or part.name)
                elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                    defined.add(part.id)
    public = {name for name in defined if not name.startswith("_")}
    tested = {
        node.attr
        for node in ast.walk(ast.parse(Path(__file__).read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "compat"
    }
    assert public == set(compat.__all__)
    assert public - tested == set()


def is_private(name):
    return name.startswith("_") and name != "_" and not name.endswith("__")


@cache
def private_attributes():
    """Those of the objects of torch that Firebrick handles."""
    optimizer, graph = torch.optim.SGD([nn.Parameter(torch.ones(1))]), fx.Graph()
    objects = [torch.ones(1), nn.LSTM(1, 1), nn.BatchNorm1d(1), aten.add.Tensor, aten.add, Ops()]
    objects += [optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer), torch.Generator()]
    objects += [graph, graph.placeholder("x"), torch.ones(1, requires_grad=True).sin().grad_fn]
    return {name for each in objects for name in dir(each) if is_private(name)}


def private_uses(source):
    """Private names reached from an import of torch, and private attributes of torch's objects."""
    nodes, from_torch, found = list(ast.walk(ast.parse(source))), set(), []
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if path[0] == "torch":
                from_torch.add(alias.asname or alias.name.split(".")[0])
                found += filter(is_private, path)
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            own.update([node.attr] if ast.unparse(node.value) == "self" else [])
        elif isinstance(node, ast.keyword):  # as in vars(self).update(_name=name)
            own.add(node.arg)
    for node in nodes:
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value).split(".")
            is_op = owner[-1] in ("aten", "prims")
            is_theirs = owner[0] in from_torch or node.attr in private_attributes() - own
            found += [node.attr] if is_theirs and not is_op else []
        elif isinstance(node, ast.Constant) and node.value in private_attributes() - own:
            found.append(node.value)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.overrides import _pop_mode",
        "import torch; torch._C",
        "from torch import nn; nn.init._calculate_correct_fan",
        "op._schema",
        "self._buffers['bias']",
        "getattr(tensor, '_version')",
    ],
)
def test_the_search_finds_each_kind_of_private_name(source):
    assert len(private_uses(source)) == 1


def sources():
    package = Path(firebrick.__file__).parent
    paths = (path for path in package.rglob("*.py") if path != Path(compat.__file__))
    # The runtime has no torch, which import-linter holds.
    return {path: path.read_text() for path in paths if package / "runtime" not in path.parents}


def test_no_other_module_uses_a_private_name_of_torch():
    found = {path: private_uses(source) for path, source in sources().items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_only_ops_that_torch_is_known_to_have_dropped_are_missing():
    """A misspelt op would pass for one that this release lacks."""
    named = {name for text in sources().values() for name in re.findall(r"\baten\.(\w+)", text)}
    assert {name for name in named if not hasattr(aten, name)} <= {"cholesky", "qr"}
