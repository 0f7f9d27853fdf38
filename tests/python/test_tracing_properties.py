"""Random Python functions give the same values and dtypes when they are traced as in eager PyTorch."""

import math
import random

import pytest
import torch

import tilewright as tw

SIZE = 8
INTEGER_DTYPES = ["torch.uint8", "torch.int8", "torch.int16", "torch.int32", "torch.int64"]
FLOAT_DTYPES = ["torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"]
NUMBERS = ["0", "1", "3", "-2", "7", "100", "300", "-129", "40000", "1103515245", "2**40 + 1", "0x9E3779B97F4A7C15"]
NUMBERS += ["0.1", "0.3", "-1.7", "2.5", "1e-3", "1000.1", "True"]
CAST_TARGETS = [*INTEGER_DTYPES, *FLOAT_DTYPES, "torch.bool", "int", "float", "bool"]

# Only operations whose results IEEE 754 fixes, so that every comparison is exact. {a}, {b} and {c} are tensors, {n} is
# a Python number, {x} is either, and {t} is a dtype.
EXPRESSIONS = [
    *[
        f"{{a}} {operator} {{x}}"
        for operator in ("+", "-", "*", "/", "%", "<", ">=", "==", "&", "|", "^")
        for _ in "ab"
    ],
    *[f"({{n}}) {operator} {{a}}" for operator in ("+", "-", "*", "/", "<")],
    *["{a}.to({t})"] * 4,
    *("{a}.long() // {x}", "{a}.to(torch.int8) // {x}", "torch.fmod({a}, {x})", "{a} << ({b} & 15)", "{a} >> 3"),
    *("torch.div({a}, {b}, rounding_mode='trunc')", "-{a}", "~{a}", "abs({a})", "{a}.sign()", "{a}.square()"),
    *("{a} ** 2", "{a}.floor()", "{a}.ceil()", "{a}.round()", "{a}.trunc()", "{a}.abs().reciprocal()", "{a}.relu()"),
    *("torch.minimum({a}, {b})", "torch.maximum({a}, {b})", "{a}.clamp(min=-3, max=100)", "{a}.clamp(max=0.3)"),
    *("torch.where({a} > {b}, {c}, {x})", "{a}.masked_fill({b} > {c}, {n})", "torch.logical_xor({a}, {b})"),
    *("{a}.type_as({b})", "torch.full_like({a}, {n})", "{a}.byte()", "{a}.short()", "{a}.clone()", "+{a}"),
    *("{a}.to({a}.dtype, copy=True)", "{a}.contiguous()"),
]
EDITS = ["{a} += {x}", "{a} -= {x}", "{a} *= {x}", "{a} ^= {x}", "{a}.neg_()", "{a}.copy_({b})", "{a}.clamp_(max=50)"]
VECTOR_EXPRESSIONS = [
    *("torch.stack([{a}.sum(), {b}.amax(), {c}.amin()])", "{a}[0]", "{a}[-1]", "{a}[1:]", "{a}[::2]", "{a}[...]"),
    *("{a}[None]", "{a}.unsqueeze(0)", "{a}.squeeze()", "{a}.unbind()[1]", "{a}.select(0, 1)", "{a}.clone()", "+{a}"),
    *("{a}.to({t})", "{a}.to({a}.dtype, copy=True)", "{a} + {x}", "{a} < {x}", "{a}.sum()", "{a}.any()", "{a} @ {a}"),
    *("torch.where({a} > {b}, {a}, {c})", "torch.arange(3)", "torch.ones(3, dtype={t})", "torch.zeros((), dtype={t})"),
]
VECTOR_EDITS = [*EDITS[:2], *EDITS[3:], "{a}[0] = {x}", "{a}[1:] += {x}", "{a}[1] += {x}", "{a}.zero_()"]


def create_tables():
    """A captured tensor [SIZE,3] of each dtype. float64 holds timestamps, which float32 cannot tell apart."""
    tables = {"bool": torch.rand(SIZE, 3) < 0.5, "timestamps": 1.7e9 + 10 * torch.rand(SIZE, 3, dtype=torch.float64)}
    for name in INTEGER_DTYPES:
        limits = torch.iinfo(eval(name))
        tables[name[6:]] = torch.randint(limits.min, limits.max, (SIZE, 3), dtype=eval(name))
    return tables | {name[6:]: (8 * torch.randn(SIZE, 3, dtype=torch.float64)).to(eval(name)) for name in FLOAT_DTYPES}


class RandomFunction:
    """Statements are drawn one by one, and kept if eager PyTorch gives a defined result for all the examples."""

    def __init__(self, seed, variables, tables, cast_targets=CAST_TARGETS):
        self.generator = random.Random(seed)
        self.variables, self.tables, self.cast_targets = dict(variables), tables, cast_targets
        self.lines = [f"{name} = {source}" for name, source in variables.items()]

    def run(self, lines, **inputs):
        """Every variable's value."""
        namespace = {"torch": torch, "tables": self.tables, **inputs}
        exec("\n".join(lines), namespace)
        return [namespace[name] for name in self.variables if name in namespace]

    def add_statements(self, count, expressions, edits, examples):
        """`examples` is a function that gives new inputs, as a list of dicts."""
        for _ in range(count):
            while not self._try_statement(expressions, edits, examples):
                pass

    def _try_statement(self, expressions, edits, examples):
        choose, name = self.generator.choice, f"v{len(self.variables)}"
        fields = {field: choose([*self.variables, *list(self.variables)[-3:] * 2]) for field in "abc"}
        fields |= {"n": choose(NUMBERS), "t": choose(self.cast_targets)}
        fields["x"] = choose([fields["b"], fields["n"]])
        is_edit = self.generator.random() < 0.25
        line = (choose(edits) if is_edit else f"{name} = {choose(expressions)}").format(**fields)
        checks = [f"check({', '.join(self.variables)}{'' if is_edit else ', ' + name})"]
        try:
            for inputs in examples():
                with _RejectUndefined():
                    self.run([*self.lines, line, *checks], check=_check_finite, **inputs)
        except (RuntimeError, TypeError, IndexError, ValueError, OverflowError):
            return False
        self.lines.append(line)
        if not is_edit:
            self.variables[name] = line
        return True

    def __str__(self):
        return "\n".join(self.lines)


def _check_finite(*tensors):
    if not all(x.dim() <= 1 + (x.shape == (SIZE, SIZE)) and x.numel() > 0 and x.isfinite().all() for x in tensors):
        raise ValueError("a value is empty, not finite, or a matrix")


class _RejectUndefined(torch.utils._python_dispatch.TorchDispatchMode):
    """Refuses what PyTorch leaves to the compiler or to the order of a loop."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        name = func.__name__.split(".")[0]
        before = [x.clone() for x in tensors]
        storages = {x.untyped_storage().data_ptr() for x in tensors}
        if name.endswith("_") and len(storages) < len({id(x) for x in tensors}):
            raise ValueError("the operands of an in-place operation overlap")
        result = func(*args, **(kwargs or {}))
        truncates = name in ("_to_copy", "copy_", "fill_") and before[-1].is_floating_point()
        if truncates and str(result.dtype) in INTEGER_DTYPES and (result.double() != before[-1].double().trunc()).any():
            raise ValueError("a float is out of an integer's range")
        if name in ("remainder", "fmod", "floor_divide") and result.is_floating_point():
            is_narrow_quotient = name == "floor_divide" and result.element_size() == 2
            if is_narrow_quotient or (abs(before[0] / args[1]) > 1e6).any():
                raise ValueError("PyTorch's vector and scalar loops differ")
        return result


def create_grid_inputs():
    i, j = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    return [{"i": i.clone(), "j": j.clone()}]


def find_visible_pairs(device, dtype, **functions):
    zeros, values = torch.zeros(1, 1, SIZE, SIZE, dtype=dtype, device=device), torch.eye(SIZE, dtype=dtype)
    return tw.attention(zeros, zeros, values.to(device)[None, None], **functions)[0, 0] > 0


def check_function(function, expected, device, dtype, role):
    """Traces a function that compares each variable with `expected`, its values [SIZE,SIZE,...] in eager PyTorch."""
    function.tables = {name: table.to(device) for name, table in function.tables.items()}
    expected = [values.to(device) for values in expected]

    def is_equal(b, h, i, j):
        results = function.run(function.lines, i=i.clone(), j=j.clone())
        assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape[2:]) for x in expected], str(function)
        return torch.stack(
            [(x == values[i, j]).all().bool() for x, values in zip(results, expected, strict=True)]
        ).all()

    def hide_unequal(score, b, h, i, j):
        return torch.where(is_equal(b, h, i, j), score, -math.inf)

    visible = find_visible_pairs(device, dtype, **{role: is_equal if role == "mask" else hide_unequal})
    assert visible.all(), f"differs at (i, j) = {(~visible).nonzero()[0].tolist()}:\n{function}"


def check_scalar_function(seed, device, dtype, role):
    tables, generator = create_tables(), random.Random(seed)
    loads = [f"tables[{name!r}][{generator.choice('ij')}, 0]" for name in generator.sample(sorted(tables), 4)]
    function = RandomFunction(seed, {f"v{n}": source for n, source in enumerate(["i - j", *loads])}, tables)
    function.add_statements(10, EXPRESSIONS, EDITS, create_grid_inputs)
    check_function(function, function.run(function.lines, **create_grid_inputs()[0]), device, dtype, role)


def _get_seed_ranges(quick_count, full_count):
    return [
        pytest.param(range(quick_count), id="quick"),
        pytest.param(range(quick_count, full_count), id="full", marks=pytest.mark.full),
    ]


@pytest.mark.parametrize("seeds", _get_seed_ranges(25, 250))
@pytest.mark.parametrize(("dtype", "role"), [(torch.float32, "mask"), (torch.float64, "score")], ids=str)
def test_scalar_functions(seeds, dtype, role):
    for seed in seeds:
        check_scalar_function(seed + 1000 * (role == "score"), "cpu", dtype, role)


@pytest.mark.full
def test_scalar_functions_on_every_backend(backend):
    for seed in range(2):
        check_scalar_function(seed, backend, torch.float32, "mask")


@pytest.mark.parametrize("seeds", _get_seed_ranges(15, 150))
def test_vectors_and_views(seeds):
    pairs = [(i, j) for i in range(SIZE) for j in range(SIZE)]
    for seed in seeds:
        # Two distinct rows, so that checking four pairs checks them all.
        tables = {name: table[:2].repeat(SIZE // 2, 1) for name, table in create_tables().items()}
        first, second = random.Random(seed).sample(["bool", "uint8", "int8", "int32", "float32", "timestamps"], 2)
        variables = {"v0": f"tables[{first!r}][i].clone()", "v1": f"tables[{second!r}][j].to(copy=True)"}
        variables |= {"v2": "i % 2 - j % 2", "v3": "torch.zeros(3, dtype=torch.int16)"}
        function = RandomFunction(seed, variables, tables, [*INTEGER_DTYPES, "float"])

        def create_inputs():
            return [{"i": torch.tensor(i), "j": torch.tensor(j)} for i in range(2) for j in range(2)]

        function.add_statements(10, VECTOR_EXPRESSIONS, VECTOR_EDITS * 2, create_inputs)
        runs = [function.run(function.lines, **inputs) for inputs in create_inputs()]
        stacked = [torch.stack([values[i % 2 * 2 + j % 2] for i, j in pairs]) for values in zip(*runs, strict=True)]
        check_function(function, [x.unflatten(0, (SIZE, SIZE)) for x in stacked], "cpu", torch.float32, "mask")


@pytest.mark.parametrize("seeds", _get_seed_ranges(8, 80))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_gates(seeds, dtype):
    """Continuous arithmetic is more precise than PyTorch's, so the gate ends in a step function."""
    for seed in seeds:
        g, u = (4 * torch.randn(2, SIZE, SIZE)).to(dtype)
        function = RandomFunction(seed, {"v0": "g", "v1": "u"}, {}, [*INTEGER_DTYPES, "torch.bfloat16", "bool"])
        function.add_statements(6, EXPRESSIONS, EDITS, lambda g=g, u=u: [{"g": g.clone(), "u": u.clone()}])

        def gate(g, u, function=function):
            results = function.run(function.lines, g=g.clone(), u=u.clone())
            return sum((x.double().clamp(-1e6, 1e6) * 4096).long() % 13 for x in results[-3:])

        assert torch.equal(tw.gated(g, u, gate=gate), gate(g, u).to(dtype)), str(function)
