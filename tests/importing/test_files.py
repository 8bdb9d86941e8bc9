"""However a trace is saved, it gives the same scenario; and a bad one, an error."""

import gzip
import json

import pytest
from click.testing import CliRunner
from gpu_traces import planted, write_traces

import pipesim
from pipesim import limits
from pipesim.cli import main
from pipesim.importing.traces import stream


@pytest.fixture
def traces(tmp_path):
    write_traces(tmp_path, [planted("1f1b", [0.01, 0.02], 2, 2)])
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize(
    "saved",
    [
        lambda trace: gzip.compress(json.dumps(trace).encode()),
        lambda trace: json.dumps(trace, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda trace: f"```json\n{json.dumps(trace)}\n```\n".encode(),
        lambda trace: f"me@node:~$ cat trace.json\n{json.dumps(trace)}\nme@node:~$ ".encode(),
        lambda trace: json.dumps(trace, separators=",:").encode("utf-16"),
        lambda trace: json.dumps(
            dict(reversed(trace.items())) | {"z": [{"a": 1}, {"b": 2}]}
        ).encode(),
        lambda trace: (
            json.dumps(trace).replace("adam", '}, {\\" #').encode().replace(b" #", b"\xff")
        ),
    ],
)
def test_a_trace_is_read_in_pieces_however_it_is_saved(traces, monkeypatch, saved):
    expected = pipesim.import_job(traces).scenario
    for path in traces:
        path.write_bytes(saved(json.loads(path.read_text())))
    monkeypatch.setattr(limits, "FILE_BYTES", 300)
    monkeypatch.setattr(stream, "_PIECE_CHARACTERS", 7)
    assert pipesim.import_job(traces).scenario == expected


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda content: content[:2000], "cut short"),
        (lambda content: b"```\n" + content[:2000], "cut short"),
        (lambda content: b"Here it is: " + content, "other text around it"),
        (lambda content: content + b" Thanks!", "other text around it"),
        (lambda content: gzip.compress(content)[:400], "cannot read"),
        (lambda content: b"", "rank-1.json is empty"),
        (lambda content: b'{"traceEvents": []}', "no forward pass"),
        (lambda content: b'{"traceEvents": [3]}', "not as torch.profiler writes"),
        (lambda content: content.replace(b'"dur": 4', b'"dur": null'), "not as torch.profiler"),
        (lambda content: content.replace(b'"dur": 4', b'"dur": NaN'), "out of range"),
        (lambda content: content.replace(b'"adam"', b"7"), "not as torch.profiler writes"),
        (lambda content: content.replace(b'"rank": 1', b'"rank": 0'), "both of rank 0"),
        (lambda content: content.replace(b"Step#", b"Step#9"), "no step in common"),
    ],
)
def test_a_bad_trace_is_refused(traces, spoil, words):
    traces[1].write_bytes(spoil(traces[1].read_bytes()))
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.import_job(traces)


def test_the_command_writes_the_scenario_and_spares_its_input(traces, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, ["import", *map(str, arguments)])

    output, script = tmp_path / "job.yaml", tmp_path / "train.sh"
    assert "Bottleneck" in run(*traces, "--output", output).output
    record = json.loads(run(*traces, "--json").output)
    assert pipesim.estimate(output).step_time_s == record["replayed_step_time_s"]
    assert "one of the files" in run(*traces, "--output", traces[0]).output
    script.write_text("torchrun pretrain_gpt.py")
    refusal = run(script)
    assert (refusal.exit_code, "starts no training" in refusal.output) == (2, True)
