import copy
import gc
import json
import math
import pickle
import types
import weakref
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorcheck
from tensorcheck.execution.tracing import recorder
from tensorcheck.npu import VirtualNPU
from tests import models
from tests.models import FAULTS, BadGradient, planted, with_one


def traced(model, step, steps=2, **options):
    """Gives the last result, once all steps have shown the same origin."""
    with tensorcheck.Tracer(model, **options) as tracer:
        results = []
        for _ in range(steps):
            model.zero_grad()
            loss = step(model)
            if loss.requires_grad:
                loss.backward()
            results.append(tracer.check())
    assert len({where(result) for result in results}) == 1
    return results[-1]


def where(result):
    assert result.finite == bool(result) == (result.origin is None)
    return result.origin and (result.origin.module, result.origin.phase)


def module_of(forward, **children):
    module = type("Made", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def applying(function):
    return module_of(lambda _, x: function(x))


def on_ones(device):
    return lambda model: model(torch.ones(2, 4, device=device)).sum()


def overflowing():
    model, _ = models.decoder()
    for projection in (model.model.layers[1].mlp.gate_proj, model.model.layers[1].mlp.up_proj):
        projection.weight.data *= 5000
    return model


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_a_fault_that_is_planted_in_any_module_is_found_there(architecture, device):
    (model, step), found, expected = architecture(), {}, {}
    with tensorcheck.Tracer(model.to(device)) as tracer:
        step(model).backward()
        assert tracer.check().finite
        for name, module in model.named_modules():
            for fault, (spoil, phase) in FAULTS.items():
                model.zero_grad()
                with planted(module, spoil) as done:
                    loss = step(model)
                if phase == "backward":
                    loss.backward()
                result = tracer.check()
                # A bad gradient does no harm if its output goes unused, or if a ReLU makes it zero.
                gradients = (weight.grad for weight in model.parameters() if weight.grad is not None)
                if done and (phase == "forward" or not all(x.isfinite().all() for x in gradients)):
                    found[name, fault], expected[name, fault] = where(result), (name, phase)
    assert len(found) > 60
    assert found == expected


def test_a_product_that_overflows_is_its_makers_fault(device):
    model, made = overflowing().half().to(device), []
    with model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, given: made.append(given[0])):
        origin = traced(model, models.text_loss).origin
    product = made[-1]
    assert (origin.module, origin.kind, origin.phase) == ("model.layers.1.mlp", "LlamaMLP", "forward")
    assert (origin.dtype, origin.shape) == ("F16", product.shape)
    assert (origin.nan, origin.posinf, origin.neginf) == (0, product.isposinf().sum(), product.isneginf().sum())
    assert list(origin.index) == product.isinf().nonzero()[0].tolist()
    assert origin.given["from model.layers.1.mlp.up_proj"] * origin.given["from model.layers.1.mlp.act_fn"] > 65504


def test_the_index_in_a_transposed_tensor(device):
    def spoil(x):
        x = x.new_ones(3, 4, 5).permute(2, 0, 1)
        x[4, 1, 2] = math.nan
        return x

    origin = traced(nn.Sequential(applying(spoil)), on_ones(device)).origin
    assert (origin.shape, origin.index) == ((5, 3, 4), (4, 1, 2))


def test_a_bad_gradient_is_told_from_those_of_the_other_users_of_its_tensor(device):
    def forward(self, x):
        x = self.first(x)
        return self.a(x) + self.b(x) + (BadGradient.apply(x) if self.is_to_blame else x)

    for culprit in ("a", "b", ""):
        children = {name: applying(BadGradient.apply if name == culprit else torch.tanh) for name in "ab"}
        model = module_of(forward, first=nn.Linear(4, 4), **children).to(device)
        model.is_to_blame = not culprit
        assert where(traced(model, on_ones(device))) == (culprit, "backward")


def test_a_gradient_that_is_bad_only_for_a_weight(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    model[1].weight.register_hook(lambda gradient: with_one(gradient, math.inf))
    origin = traced(model, on_ones(device)).origin
    assert (origin.module, origin.place, origin.index) == ("1", "the gradient of its weight", (1, 1))


def test_what_comes_from_outside_is_no_modules_fault(device):
    model = nn.Sequential(nn.Linear(4, 4)).to(device)
    batch = traced(model, lambda model: model(torch.full((2, 4), math.nan, device=device)).sum())
    loss = traced(model, lambda model: BadGradient.apply(model(torch.ones(2, 4, device=device))).sum())
    assert (where(batch), where(loss)) == (("", "forward"), ("", "backward"))
    assert batch.origin.is_inherited
    assert loss.origin.is_inherited


def causal(x):
    return torch.full((4, 4), -math.inf, device=x.device).triu(1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.softmax(self.linear(x) + self.mask(x)),
        lambda self, x: self.softmax(self.dropout(self.linear(x).masked_fill(causal(x) < 0, -math.inf))),
        lambda self, x: self.attention(x, x, x, attn_mask=causal(x) + self.linear(x))[0],
        lambda self, x: self.linear(x) + causal(x),
    ],
    ids=["a module's", "masked scores", "with a bias", "masked logits"],
)
def test_masks_may_hold_minus_infinity(forward, device):
    children = {"mask": applying(causal), "softmax": nn.Softmax(-1), "attention": nn.MultiheadAttention(4, 1)}
    model = module_of(forward, linear=nn.Linear(4, 4), dropout=nn.Dropout(0), **children).to(device)
    both = nn.Sequential(model, applying(lambda x: with_one(x, math.nan)))
    x = torch.randn(4, 4, device=device)
    assert traced(model, lambda model: model(x)[:, 0].sum()).finite
    if model(x).isfinite().all():
        assert where(traced(both, lambda model: model(x).sum())) == ("1", "forward")


@pytest.mark.parametrize("after", [[], [nn.LayerNorm(4)], [nn.Dropout(0), nn.Linear(4, 4), nn.LayerNorm(4)]])
def test_minus_infinity_that_does_harm_is_traced_back(after, device):
    model = nn.Sequential(nn.Linear(4, 4), applying(lambda x: with_one(x, -math.inf)), *after).to(device)
    assert where(traced(model, on_ones(device))) == ("1", "forward")


@dataclass
class Outputs:
    parts: dict


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (None, [{"deep": x}], "text"),
        lambda x: Outputs({"x": (x,)}),
        lambda x: x[::2, ::2],
        lambda x: x.double(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.to_sparse(),
        lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=torch.jagged),
        lambda x: (x[:0], x.long(), x),
    ],
    ids=["containers", "dataclass", "strided", "F64", "FP8", "complex", "sparse", "nested", "empty"],
)
def test_outputs_of_any_form(wrap, device):
    def step(model):
        model(torch.ones(2, 4, device=device))
        return torch.zeros(())

    assert traced(nn.Sequential(applying(wrap)), step).finite
    assert where(traced(nn.Sequential(applying(lambda x: wrap(with_one(x, math.nan)))), step)) == ("0", "forward")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_module_that_works_in_place_is_blamed_and_not_the_one_before(mode, device):
    model = nn.Sequential(nn.Linear(4, 4), applying(lambda x: x.mul_(math.nan)), nn.Linear(4, 4)).to(device)
    with mode():
        assert where(traced(model, on_ones(device), steps=3)) == ("1", "forward")


def test_a_shared_module_goes_by_its_first_name(device):
    shared = applying(torch.log)
    assert where(traced(nn.Sequential(shared, applying(lambda x: x - 1), shared), on_ones(device))) == ("0", "forward")


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_activation_checkpointing(use_reentrant, fault, device):
    model, step = models.decoder(use_cache=False)
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    sound = traced(model, step, statistics=True)
    assert sound.finite
    assert {module.calls for module in sound.modules} == {1}
    spoil, phase = FAULTS[fault]
    with planted(model.model.layers[0].self_attn.k_proj, spoil):
        assert where(traced(model, step)) == ("model.layers.0.self_attn.k_proj", phase)


def test_a_fault_between_checkpointed_parts_is_their_parents(device):
    def forward(self, x):
        x = BadGradient.apply(checkpoint(self.a, x.requires_grad_(), use_reentrant=True))
        return checkpoint(self.b, x, use_reentrant=True)

    model = nn.Sequential(module_of(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))).to(device)
    assert where(traced(model, on_ones(device))) == ("0", "backward")


def test_the_first_of_many_passes_counts_although_the_weights_have_changed_since(device, monkeypatch):
    monkeypatch.setattr(recorder, "LONGEST_LOG", 100)
    model, step = models.decoder()
    optimizer = torch.optim.SGD(model.to(device).parameters())
    with tensorcheck.Tracer(model, statistics=True) as tracer:
        step(model).backward()
        with planted(model.model.layers[1].mlp.up_proj, FAULTS["gradient"][0]):
            step(model).backward()
        optimizer.step()
        for _ in range(3):
            step(model).backward()
        result = tracer.check()
        assert tracer.check().finite
    assert where(result) == ("model.layers.1.mlp.up_proj", "backward")
    assert {module.calls for module in result.modules} == {5}


def test_a_step_that_the_scaler_skips_is_no_fault(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)

    def scaled(scale):
        def step(model):
            with torch.autocast(device, torch.float16):
                return torch.amp.GradScaler(device, scale).scale(on_ones(device)(model).float())

        return step

    result = traced(model, scaled(2.0**20))
    assert result.finite
    assert result.skipped.phase == "backward"
    assert "skips this step" in str(result)
    assert traced(model, scaled(1.0)).skipped is None
    with planted(model[1], FAULTS["NaN"][0]):
        assert where(traced(model, scaled(2.0**20))) == ("1", "forward")
    with planted(model[1], FAULTS["gradient"][0]):
        assert where(traced(model, scaled(0.5))) == ("1", "backward")
        assert traced(model, on_ones(device), scales_loss=True).skipped.module == "1"


@pytest.mark.parametrize("statistics", [False, True])
@pytest.mark.parametrize("architecture", [models.encoder_decoder, models.resnet])
def test_it_changes_nothing(architecture, statistics):
    (plain, step), (model, _) = architecture(), architecture()
    torch.manual_seed(1)
    for _ in range(2):
        plain.zero_grad()
        step(plain).backward()
    state = torch.get_rng_state()
    torch.manual_seed(1)
    traced(model, step, statistics=statistics)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(torch.equal(a, b) for a, b in zip(plain.state_dict().values(), model.state_dict().values(), strict=True))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain.parameters(), model.parameters(), strict=True))


@pytest.mark.parametrize("fails", [False, True])
def test_it_keeps_no_tensor_alive(fails, device):
    (model, step), made = models.decoder(), []

    def note(_module, _inputs, output):
        made.append(weakref.ref(output))
        output.register_hook(lambda gradient: made.append(weakref.ref(gradient)))

    model.to(device).model.layers[0].mlp.register_forward_hook(note)
    gc.disable()
    try:
        with tensorcheck.Tracer(model, statistics=True) as tracer:
            for _ in range(2):
                step(model).backward()
            if fails:
                with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), suppress(ZeroDivisionError):
                    step(model)
            assert len(made) >= 4
            assert [tensor() for tensor in made] == [None] * len(made)
            assert tracer.check().finite
    finally:
        gc.enable()


def test_it_leaves_nothing_behind_and_nothing_in_a_copy():
    owners = nn.Module, torch.autograd, torch.amp.GradScaler, torch.cuda.CUDAGraph, torch._dynamo.eval_frame
    model, before = nn.Sequential(nn.Linear(4, 4)), [dict(vars(owner)) for owner in owners]
    saved, first, second = pickle.dumps(model), tensorcheck.Tracer(model), tensorcheck.Tracer(model[0])
    first.__enter__()
    with second:
        assert pickle.dumps(model) == saved
        model(torch.full((4,), math.nan))
        assert (first.check().finite, second.check().finite) == (False, False)
        copy.deepcopy(model)(torch.full((4,), math.nan))
        first.__exit__()
        late = BadGradient.apply(model(torch.ones(4)))
    late.sum().backward()
    assert (first.check().finite, second.check().finite) == (True, True)
    assert [dict(vars(owner)) for owner in owners] == before


def test_statistics_are_those_of_float64(device):
    (model, step), outputs = models.decoder(attn_implementation="eager"), {}

    def keep(name):
        def hook(_module, _inputs, output):
            if torch.is_tensor(output):
                output.retain_grad()
                outputs[name] = output

        return hook

    for name, module in model.to(device).named_modules():
        module.register_forward_hook(keep(name))
    modules = {module.name: module for module in traced(model, step, statistics=True).modules}
    assert list(modules)[:3] == ["", "model", "model.embed_tokens"]
    assert len(outputs) > 20
    for name, output in outputs.items():
        found, x, gradient = modules[name], output.detach().double(), output.grad.double()
        assert (found.peak, found.gradient_peak) == (x.abs().max(), gradient.abs().max())
        assert (found.norm, found.gradient_norm) == pytest.approx((x.norm().item(), gradient.norm().item()), rel=1e-6)
    assert all(module.headroom() > 1000 for module in modules.values())  # although the mask holds the lowest F32


def test_a_tensor_of_many_pieces(device):
    x = torch.randn(9_000_001, device=device)
    x[-2] = math.inf
    result = traced(nn.Sequential(applying(lambda _: x)), on_ones(device), statistics=True)
    assert result.origin.index == (8_999_999,)
    assert result.modules[1].norm == pytest.approx(x[x.isfinite()].double().norm().item(), rel=1e-6)


def test_garbage_is_collected_between_passes_and_not_within_them(request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)
    before, thresholds = gc.get_threshold(), []
    model = nn.Sequential(nn.Linear(4, 4), applying(lambda x: thresholds.append(gc.get_threshold()[0]) or x))
    model[0].weight.register_hook(lambda _: thresholds.append(gc.get_threshold()[0]))
    with tensorcheck.Tracer(model) as tracer:
        loss = model(torch.ones(4)).sum()
        assert gc.get_threshold() == before
        loss.backward()
        assert tracer.check().finite
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        assert gc.get_threshold() == before
    assert [threshold > before[0] for threshold in thresholds] == [True, True]


def test_any_threads_give_the_same_figures(monkeypatch):
    x = torch.randn(9_000_001)
    model = nn.Sequential(applying(lambda _: x))

    def modules(threads):
        return traced(model, on_ones("cpu"), statistics=True, threads=threads).modules

    alone = modules(1)
    assert alone[1].peak == x.abs().max()
    assert modules(3) == alone
    monkeypatch.setattr("tensorcheck.execution.tracing.readings.PARALLEL_FOR", 0)  # as before torch 2.10
    assert modules(3) == alone


@pytest.mark.parametrize("rows", [8, 40_000])
def test_an_overflow_that_its_block_hides_is_found_at_any_size(rows, device, monkeypatch):
    monkeypatch.setattr("tensorcheck.devices.cuda.meter.MOST_WARPS", 4)  # so that the buffer fills, and is outgrown
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(2))).to(
        device
    )
    x = torch.randn(rows, 64, device=device)
    with tensorcheck.Tracer(model) as tracer:
        for _ in range(2):
            model(x).sum().backward()
            assert tracer.check().finite
        model[1][0].bias.data[5] = math.inf
        assert model(x).isfinite().all()
        origin = tracer.check().origin
    assert (origin.module, origin.posinf, origin.index) == ("1.0", rows, (0, 5))


def test_a_nan_that_is_wiped_out_in_place_only_when_there_is_one(device):
    wipe = applying(lambda x: x.nan_to_num_() if x.isnan().any() else x)
    model = nn.Sequential(applying(torch.sqrt), wipe)
    with tensorcheck.Tracer(model) as tracer:
        for value in (1.0, 1.0, 1.0, -1.0):
            model(torch.full((4,), value, device=device))
            assert where(tracer.check()) == (("0", "forward") if value < 0 else None)


def test_no_check_passes_after_a_forward_that_is_called_directly(device):
    model, x = nn.Sequential(nn.Linear(4, 4)).to(device), torch.ones(4, device=device)
    with tensorcheck.Tracer(model) as tracer:
        nn.Sequential(model[0])(x)  # which is no module of the model
        assert tracer.check().finite
        model.forward(x)
        with pytest.raises(tensorcheck.TensorcheckError, match="called directly"):
            tracer.check()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(4))])
def test_a_scripted_module_is_seen_from_outside(make):
    inner, other = (make(nn.Sequential(nn.Linear(4, 4), nn.Tanh())) for _ in range(2))
    model = nn.Sequential(nn.Linear(4, 4), inner)
    assert traced(model, lambda model: other(model(torch.ones(4))).sum()).finite
    next(inner.parameters()).data[0, 0] = math.nan
    assert where(traced(model, on_ones("cpu"))) == ("1", "forward")


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.same(x).masked_fill(causal(x) < 0, -math.inf),
        lambda self, x: self.same(x[:, :1] / 1000).expand(4, 4) + causal(x).half(),
        lambda _, x: (x, x.masked_fill(causal(x) < 0, -math.inf)),
    ],
    ids=["large scores", "a large input", "a second output"],
)
def test_masked_scores_in_f16(forward, device):
    x = torch.linspace(-400, 400, 16, device=device).reshape(4, 4).half()
    with tensorcheck.Tracer(model := module_of(forward, same=nn.Identity())) as tracer:
        model(x)
        assert tracer.check().finite


def test_a_parents_overflow_to_minus_infinity_is_no_mask(device):
    model = module_of(lambda self, x: self.same(x) * x.abs(), same=nn.Identity())
    x = torch.tensor([1, -300, 2], device=device).half()
    assert where(traced(model, lambda model: model(x).sum())) == ("", "forward")


def test_minus_infinity_in_a_later_output_counts_even_after_masked_scores(device):
    def forward(self, x):
        return self.linear(x) + causal(x), x.sum().log()

    model, x = module_of(forward, linear=nn.Linear(4, 4)).to(device), torch.ones(4, 4, device=device)
    with tensorcheck.Tracer(model) as tracer:
        model(x)
        assert tracer.check().finite
        model(x * 0)
        assert tracer.check().origin.shape == ()


@pytest.mark.parametrize(
    ("forward", "is_sound"),
    [
        (lambda self, x: self.same(x).softmax(-1).log(), False),
        (lambda self, x: self.softmax(x).log(), False),
        (lambda self, x: self.relu(x).log(), False),
        (lambda self, x: -1 / self.relu(x), False),
        (lambda self, x: self.same(x).sigmoid().log(), False),
        (lambda self, x: self.same(x).masked_fill(x == 2, -math.inf).log_softmax(-1), True),
        (lambda self, x: (y := self.relu(x)).masked_fill(y == 0, -math.inf), True),
        (lambda self, x: 3 * x + self.same((x != 2).float()).log(), True),
    ],
    ids=["softmax", "a child's softmax", "zeros", "a quotient", "sigmoid", "masked first", "filled", "a mask of ones"],
)
def test_the_logarithm_of_zero_is_no_mask(forward, is_sound, device):
    model = module_of(forward, same=nn.Identity(), softmax=nn.Softmax(-1), relu=nn.ReLU())
    with tensorcheck.Tracer(model) as tracer:
        assert model(torch.tensor([1.0, 2, -200, 5], device=device)).isneginf().sum() == 1
        assert tracer.check().finite == is_sound


@pytest.mark.parametrize(("values", "is_a_mask"), [([-1e9, -1e9], True), ([-1e9, -3e7], False)])
def test_a_mask_with_minus_infinity_has_one_other_fill_at_most(values, is_a_mask, device):
    model = applying(lambda _: torch.tensor([0, -math.inf, *values], device=device))
    with tensorcheck.Tracer(model) as tracer:
        model(torch.ones(1))
        assert tracer.check().finite == is_a_mask


def test_the_logarithm_of_a_vanished_probability_is_found_by_its_gradient(device):
    model = module_of(lambda self, x: self.same(x).softmax(-1).log(), same=nn.Identity())
    x = torch.tensor([0.0, -200.0], device=device, requires_grad=True)
    assert where(traced(model, lambda model: model(x)[0])) == ("", "backward")


@pytest.mark.parametrize("fault", FAULTS)
def test_blocks_alone(fault, device):
    (model, step), (spoil, phase) = models.decoder(), FAULTS[fault]
    sound = traced(model.to(device), step, blocks_only=True, statistics=True)
    assert [module.name for module in sound.modules if ".layers." in module.name] == [
        "model.layers.0",
        "model.layers.1",
    ]
    for inner, named in (("model.layers.1.mlp.up_proj", "model.layers.1"), ("model.norm", "model.norm")):
        with planted(model.get_submodule(inner), spoil):
            assert where(traced(model, step, blocks_only=True)) == (named, phase)


def test_an_overflow_is_seen_before_it_happens(tmp_path):
    result = traced(overflowing(), models.text_loss, statistics=True)
    assert result.finite
    assert min(result.modules, key=lambda module: module.headroom("fp16")).name == "model.layers.1.mlp"
    mlp = next(module for module in result.modules if module.name == "model.layers.1.mlp")
    assert (mlp.headroom(), mlp.headroom("fp8")) == (65504 / mlp.inner_peak, 448 / mlp.inner_peak)
    with pytest.raises(ValueError, match="no float dtype"):
        mlp.headroom("int8")
    assert "note   bad-activation  model.layers.1.mlp" in str(result)
    assert "The first to overflow would be model.layers.1.mlp" in str(result)
    result.save(tmp_path / "trace.json")
    document = json.loads((tmp_path / "trace.json").read_text())
    assert (document["verdict"], document["origin"]) == ("pass", None)
    assert [row["name"] for row in document["modules"]] == [module.name for module in result.modules]
    with pytest.raises(ValueError, match="must end in"):
        result.save(tmp_path / "trace.txt")


def test_a_failure_is_printed_raised_and_written():
    result = traced(overflowing().half(), models.text_loss, statistics=True)
    with pytest.raises(tensorcheck.CheckFailedError, match=r"error  bad-activation  model\.layers\.1\.mlp\n"):
        result.raise_on_failure()
    document = json.loads(result.to_json())
    assert (document["verdict"], document["origin"]["module"]) == ("fail", "model.layers.1.mlp")
    assert "<title>FAIL: LlamaForCausalLM" in result.to_html()


@pytest.mark.parametrize("mode", ["inf-nan", "saturate"])
def test_on_the_npu_the_register_is_set_by_the_origin(mode):
    npu = VirtualNPU(mode)
    assert traced(models.decoder()[0], models.text_loss, device=npu).finite
    assert npu.trace.first_set is None
    assert where(traced(overflowing().half(), models.text_loss, device=npu)) == ("model.layers.1.mlp", "forward")
    assert npu.trace.first_set.label == "model.layers.1.mlp"


@pytest.mark.parametrize("fault", ["NaN", "gradient"])
def test_a_compiled_module_is_seen_from_outside(fault, device):
    torch.compiler.reset()
    spoil, phase = FAULTS[fault]
    inner = nn.Sequential(nn.Linear(4, 4), applying(spoil))
    model = nn.Sequential(nn.Linear(4, 4), inner, nn.Linear(4, 4)).to(device)
    whole = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert where(traced(model, lambda _: on_ones(device)(whole)))[1] == phase
    assert where(traced(whole, on_ones(device)))[1] == phase
    inner.compile(backend="aot_eager", fullgraph=True)
    assert where(traced(model, on_ones(device))) == ("1", phase)


@pytest.mark.parametrize("fault", ["NaN", "gradient"])
def test_a_compiled_module_whose_graph_breaks(fault, device):
    torch.compiler.reset()
    spoil, phase = FAULTS[fault]
    inner = nn.Sequential(nn.Linear(4, 4), applying(torch.compiler.disable(spoil)), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), torch.compile(inner, backend="aot_eager")).to(device)
    assert where(traced(model, on_ones(device))) == ("1", phase)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (torch.distributions.Independent(torch.distributions.Normal(x, 1.0, validate_args=False), 1), None),
        lambda x: types.SimpleNamespace(values=[x]),
    ],
)
def test_an_output_that_is_an_object(wrap, device):
    model = nn.Sequential(nn.Linear(4, 4), applying(lambda x: wrap((-x.abs()).log()))).to(device)
    with tensorcheck.Tracer(model) as tracer:
        model(torch.ones(4, device=device))
        assert where(tracer.check()) == ("1", "forward")


def rooted(device):
    """A module that is sound, but for the gradient of its weight."""
    module = module_of(lambda self, x: x + self.weight.sqrt())
    module.weight = nn.Parameter(torch.zeros(4, device=device))
    return module


def test_gradients_that_are_returned_and_not_kept(device):
    model = nn.Sequential(nn.Linear(4, 4), rooted(device)).to(device)
    with tensorcheck.Tracer(model) as tracer:
        torch.autograd.grad(on_ones(device)(model), list(model[0].parameters()))
        assert tracer.check().finite
        torch.autograd.grad(on_ones(device)(model), list(model.parameters()))
        assert where(tracer.check()) == ("1", "backward")


def test_a_module_that_is_put_in_while_it_is_open(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4))).to(device)
    with tensorcheck.Tracer(model) as tracer:
        on_ones(device)(model).backward()
        assert tracer.check().finite
        model[1][0] = rooted(device)
        on_ones(device)(model).backward()
        assert where(tracer.check()) == ("1.0", "backward")


@pytest.mark.parametrize("inplace", [False, True])
def test_an_overflow_to_minus_infinity_that_a_relu_hides(inplace, device):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace), nn.Linear(4, 4)).to(device).half()
    model[0].weight.data[0] = -30_000
    assert where(traced(model, lambda model: model(torch.ones(2, 4, device=device).half()).sum())) == ("0", "forward")


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev, torch.func.jacfwd])
def test_the_transforms_of_torch_func(transform, device):
    model, x = nn.Sequential(nn.Linear(4, 4), applying(torch.sqrt)).to(device), torch.ones(3, 4, device=device)
    nn.init.ones_(model[0].weight)
    expected = transform(model)(x)
    with tensorcheck.Tracer(model) as tracer:
        assert torch.equal(transform(model)(x), expected)
        assert tracer.check().finite
        transform(model)(-x)
        assert where(tracer.check()) == ("1", "forward")


def test_it_says_so_if_it_saw_nothing():
    model = nn.Linear(4, 4)
    with tensorcheck.Tracer(model) as tracer:
        torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True)(torch.ones(4))
        with pytest.raises(tensorcheck.TensorcheckError, match="compiled function"):
            tracer.check()
    with pytest.raises(TypeError, match="takes a torch module"):
        tensorcheck.Tracer({"weight": model.weight})
    with pytest.raises(tensorcheck.TensorcheckError, match="it lies on meta"):
        traced(model.to("meta"), on_ones("meta"))


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_no_check_passes_if_the_model_ran_in_a_compiled_function(backend, trains, is_warm, device):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device), torch.ones(4, device=device)
    function = torch.compile(lambda x: model(x).sum(), backend=backend, fullgraph=True)
    model(x).sum().backward()
    with torch.set_grad_enabled(trains):
        if is_warm:
            function(x)
        with tensorcheck.Tracer(model) as tracer:
            model(x)
            assert tracer.check().finite
            for steps in ([function], [model, function], [function, model]):
                for step in steps:
                    step(x)
                with pytest.raises(tensorcheck.TensorcheckError, match="cannot see into a compiled function"):
                    tracer.check()
            model(x)
            assert tracer.check().finite


def test_no_check_passes_if_only_a_compiled_function_ran():
    torch.compiler.reset()
    model, x = nn.Softplus(), torch.ones(4)
    with tensorcheck.Tracer(model) as tracer:
        model(x)
        assert tracer.check().finite
        torch.compile(lambda x: model(x), backend="eager")(x)
        with pytest.raises(tensorcheck.TensorcheckError, match="nothing else has run"):
            tracer.check()


def test_compiled_code_beside_the_model_is_no_obstacle(device):
    torch.compiler.reset()
    model, teacher = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device) for _ in range(2))
    model[0].bias.requires_grad_(False)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(4, device=device)
    loss = torch.compile(lambda y: (y - teacher(x)).square().mean(), backend="aot_eager")
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    with tensorcheck.Tracer(model) as tracer:
        for _ in range(2):
            loss(model(x)).backward()
            update()
            optimizer.zero_grad()
            assert tracer.check().finite
        with planted(model[1], FAULTS["gradient"][0]):
            loss(model(x)).backward()
        assert where(tracer.check()) == ("1", "backward")


@pytest.mark.gpu
def test_no_check_passes_after_the_replay_of_a_cuda_graph():
    model, x, graph = nn.ReLU(), torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    with tensorcheck.Tracer(model) as tracer:
        model(x)
        graph.replay()
        with pytest.raises(tensorcheck.TensorcheckError, match="cannot see into the replay of a CUDA graph"):
            tracer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["make_graphed_callables", "reduce-overhead"])
def test_a_module_that_replays_cuda_graphs_is_seen_from_outside(way):
    torch.compiler.reset()
    inner, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda(), torch.ones(4, device="cuda")
    model = nn.Sequential(nn.Linear(4, 4).cuda(), inner)
    if way == "reduce-overhead":
        inner.compile(mode=way)
    else:
        torch.cuda.make_graphed_callables(inner, (x.clone().requires_grad_(),))
    loss = torch.compile(lambda y: y.square().sum(), mode="reduce-overhead")
    with tensorcheck.Tracer(model) as tracer:
        for step in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            if step == 4:
                inner[0].weight.data[0, 0] = math.nan
            loss(model(x)).backward()
            model.zero_grad()
            assert where(tracer.check()) == (("1", "forward") if step == 4 else None)


@pytest.mark.gpu
def test_it_refuses_to_be_captured_in_a_cuda_graph():
    model, x = nn.ReLU(), torch.ones(4, device="cuda")
    with tensorcheck.Tracer(model), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x += 1
        with pytest.raises(tensorcheck.TensorcheckError, match="CUDA graph"):
            model(x)


@pytest.mark.gpu
def test_the_host_waits_only_when_the_result_is_read():
    model, stream = nn.Sequential(nn.ReLU(), applying(lambda x: x / 0)), torch.cuda.Stream()
    with tensorcheck.Tracer(model) as tracer, torch.cuda.stream(stream):
        for cycles in (0, 0, 0, 2_000_000_000):
            torch.cuda._sleep(cycles)
            model(torch.ones(4, device="cuda", requires_grad=True)).sum().backward()
            result = tracer.check()
            assert not cycles or not stream.query()
            assert where(result) == ("1", "forward")
            del result


def test_a_result_replaces_an_earlier_one_and_no_part_of_a_model(tmp_path):
    result, config = traced(nn.Linear(4, 4), on_ones("cpu")), tmp_path / "config.json"
    config.write_text('{"model_type": "llama"}')
    for name in ("trace.json", "trace.html") * 2:
        result.save(tmp_path / name)
    with pytest.raises(tensorcheck.TensorcheckError, match="part of a checkpoint"):
        result.save(config)
    assert config.read_text() == '{"model_type": "llama"}'
