"""The benchmark's rows, checks and reports. No test here depends on how long anything takes."""

import dataclasses
import json
from xml.etree import ElementTree

import pytest
import torch

from tilewright import bench
from tilewright.bench import runner
from tilewright.bench.agreement import agree
from tilewright.bench.rows import Case, Row, Setting, Target
from tilewright.cli import main

CPU = bench.DEVICES["cpu"]
ROWS = {row.name: row for row in bench.select_rows(CPU, [], full=True)}
GPU_ROWS = [
    row for row in bench.select_rows(bench.DEVICES["cuda"], [], full=True) if not row.full_only or "new" in row.name
]


@pytest.mark.parametrize("name", ROWS)
def test_each_row_agrees_with_pytorch_on_a_shortened_problem(name):
    case = ROWS[name].build(Setting(torch.device("cpu"), shrink=5 if "window 256 forward" in name else 16))
    references = [*case.peers.values(), *filter(None, [case.expected])]
    assert references
    assert all(agree(case.ours(), reference()) for reference in references)


@pytest.mark.parametrize("row", GPU_ROWS, ids=lambda row: row.name)
def test_each_gpu_row_can_be_built_and_agrees_on_the_cpu(row):
    case = row.build(Setting(torch.device("cpu"), shrink=1 if "tiny" in row.name else 256))
    assert agree(case.ours(), (case.expected or next(iter(case.peers.values())))())


def test_work_counts_visible_pairs_only():
    setting = Setting(torch.device("cpu"), shrink=4)
    per_pair = 4 * 16 * 128
    assert ROWS["attention bf16 causal forward"].build(setting).work == per_pair * 512 * 513 // 2
    assert ROWS["attention bf16 full backward"].build(setting).work == 2.5 * per_pair * 512 * 512
    assert ROWS["attention bf16 window 256 forward"].build(setting).work == per_pair * (256 * 257 // 2 + 256 * 256)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("wrong", [0.0, torch.nan, 1.25])
def test_agreement_rejects_one_wrong_row(dtype, wrong):
    expected = torch.randn(4, 500, 64, generator=torch.Generator().manual_seed(0))
    ours = expected.to(dtype, copy=True)
    assert agree([ours], [expected])
    ours[2, 321] *= wrong
    assert not agree([ours], [expected])


def test_verdicts():
    target = Target(speedup=3, over="SDPA", share_of_limit=0.5, share_of_baseline=0.8, seconds_over_baseline=0.02)
    result = runner.Result(
        row=Row("row", "shape", None, target, "causal"),
        seconds=1.0,
        samples=1,
        peer_seconds={"SDPA": 5.0, "SDPA via fp32": 3.5, "flex": 2.0},
        skipped_peers=[],
        baseline_seconds=0.99,
        agrees=True,
        rate=60.0,
        limit_kind="fp32",
        limit=100.0,
    )
    assert (result.best_peer, result.speedup()) == ("flex", 2.0)
    measured = [(verdict.measured, verdict.met) for verdict in result.verdicts()]
    assert measured == [("3.50x", True), ("60%", True), ("99%", True), ("+10.0 ms", True)]
    assert not any(verdict.met for verdict in dataclasses.replace(result, seconds=2.0, rate=30.0).verdicts())


def test_json_report(capsys):
    assert main(["bench", "fp32", "forward", "--seconds=0.01", "--json", "--device=cpu"]) == 0
    output = capsys.readouterr()
    report = json.loads(output.out)
    (row,) = report["rows"]
    assert row["agrees"]
    assert row["speedup"] == pytest.approx(row["peer_seconds"]["SDPA"] / row["seconds"])
    assert row["share_of_limit"] == pytest.approx(row["flops_per_second"] / report["limits"]["fp32"])
    assert "[1/1] attention fp32 causal forward" in output.err


def test_table(capsys):
    assert main(["bench", "tiny", "--seconds=0.01", "--device=cpu"]) == 0
    assert "1 of 1 rows agree with PyTorch" in capsys.readouterr().out


def test_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "tiny", "--seconds=0.01", "--device=cpu", "--json", "--plot"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert f"{row['speedup']:.2f}x {row['best_peer']}" in ElementTree.parse("bench.svg").getroot().itertext()


def test_bars_are_logarithmic_and_only_for_rows_that_agree(tmp_path):
    def result(name, peers, agrees=True):
        return runner.Result(Row(f"family {name}", "", None, Target()), 1.0, 1, peers, [], None, agrees, None, None)

    results = [result("<a&b>", {"x": 2.0, "y": 9.0}), result("b", {"x": 8.0}), result("c", {"x": 0.5})]
    bench.chart.draw(CPU, [*results, result("wrong", {"x": 3.0}, False), result("alone", {})], tmp_path / "a.svg")
    svg = ElementTree.parse(tmp_path / "a.svg").getroot()
    bars = [(int(bar.get("x")), int(bar.get("width"))) for bar in svg.findall("{*}rect[@x]")]
    origin, doubling = bars[0]
    assert bars == [(origin, doubling), (origin, 3 * doubling), (origin - doubling, doubling)]
    assert {"<a&b>", "wrong", "alone"} & set(svg.itertext()) == {"<a&b>"}


def test_disagreement_fails_the_run(monkeypatch, capsys):
    case = Case(ours=lambda: [torch.zeros(2, 2)], peers={"peer": lambda: [torch.ones(2, 2)]})
    monkeypatch.setitem(bench.attention.ROWS, "cpu", [Row("wrong", "2x2", lambda setting: case, Target(speedup=1))])
    assert main(["bench", "wrong", "--seconds=0.01", "--device=cpu"]) == 1
    assert "DISAGREES" in capsys.readouterr().out


@pytest.mark.parametrize(("copies", "verdict"), [(1, ("50%", True)), (3, ("150%", False))])
def test_memory_is_the_most_that_is_held_at_once(copies, verdict):
    def holding(count):
        for _ in range(4):
            del [torch.ones(256, 256) for _ in range(count)][:]
        return [torch.ones(2, 2)]

    case = Case(lambda: holding(copies), {"frugal": lambda: holding(2), "lavish": lambda: holding(5)})
    row = Row("memory", "", lambda setting: case, Target(less_memory=True))
    (result,) = runner.run_rows([row], CPU, seconds=0.01, full=True, announce=print).results
    assert result.verdicts() == [runner.Verdict("less memory", *verdict)]


def test_a_row_or_peer_that_raises_does_not_stop_the_others(monkeypatch, capsys):
    def broken():
        raise RuntimeError("no kernel")

    def ones():
        return [torch.ones(2, 2)]

    cases = {"first": Case(broken), "second": Case(ones, {"absent": broken, "present": ones})}
    rows = [Row(name, "2x2", lambda setting, case=case: case, Target(speedup=1)) for name, case in cases.items()]
    monkeypatch.setattr("tilewright.cli.bench.select_rows", lambda *arguments, full: rows)
    assert main(["bench", "--seconds=0.01", "--device=cpu", "--full"]) == 1
    output = capsys.readouterr().out
    assert "FAILED first: RuntimeError: no kernel" in output
    assert "absent could not run 1 row(s): no kernel" in output
    assert "1 of 2 rows agree" in output


def test_full_adds_rows(capsys):
    main(["bench", "--list"])
    default = set(capsys.readouterr().out.splitlines())
    main(["bench", "--list", "--full"])
    assert set() < default < set(capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "no row's name contains nonsense"),
        (["--device=abacus"], "--device"),
        (["--seconds=0"], "positive"),
        (["--plot", "attention"], "must name an .svg file"),
        (["--plot", "absent/chart.svg"], "cannot write"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_compiled_flex_agrees(capsys):
    assert main(["bench", "--full", "alibi forward", "--device=cpu", "--seconds=0.01", "--json"]) == 0
    assert "compiled flex" in json.loads(capsys.readouterr().out)["rows"][0]["peer_seconds"]
