"""However a job's file was saved or pasted, it gives the same job, or a message with the cause."""

import gzip
import io
import lzma
import os
import re
import tarfile
import zipfile
from pathlib import Path

import pytest

import pipesim
from pipesim import limits

JOBS = Path(__file__).with_name("jobs")
SCRIPT, LOG, TOML, PRINTED = (
    (JOBS / name).read_text()
    for name in ("llama.slurm", "megatron.log", "llama3.toml", "printed.json")
)


def imported(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    others = [JOBS / "deepspeed.sh"] * (path.name == "ds_config.json")
    devices = 8 if path.name in ("llama3.toml", "printed.json") else None
    return pipesim.import_job([path, *others], devices=devices)


PASTED = {
    "fence": lambda text: f"```bash\n{text}```\n",
    "prompt": lambda text: f"(env) me@node-1:~/run$ cat job\n{text}[me@node-1 run]$ ",
    "indented": lambda text: re.sub("(?m)^", "    ", text),
    "invisible": lambda text: text.replace("pipeline", "pipe\u200bline"),
    "curly quotes": lambda text: re.sub(r'"(.*?)"', "\u201c\\1\u201d", text),
    "long dashes": lambda text: re.sub(" --(?=pipeline|use)", " \u2014", text),
}
CONFIGS = ["llama.slurm", "ds_config.json", "llama3.toml", "printed.json"]
CASES = [(name, how) for name in CONFIGS for how in PASTED]
CASES += [(log, how) for log in ("megatron.log", "torchtitan.log") for how in [*PASTED][:4]]


@pytest.mark.parametrize(("name", "how"), CASES)
def test_pasting_changes_nothing(tmp_path, name, how):
    (path := tmp_path / "Zoë's runs (2)" / name).parent.mkdir()
    text = (JOBS / name).read_text()
    pasted, clean = imported(path, PASTED[how](text)), imported(path, text)
    assert (pasted.scenario, pasted.warnings) == (clean.scenario, clean.warnings)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("train.log", LOG)
    return content.getvalue()


def tarred():
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        archive.add(JOBS / "megatron.log", "train.log")
    return content.getvalue()


def printed_with(key):
    return PRINTED.replace('"model.dim"', f'{key}, "model.dim"')


FOLDED = f'"model.layers.{{{"0..20000," * 99}1}}.x": 1'
REFUSED = {
    "zip": ("a.zip", zipped(), "an archive"),
    "tar": ("a.tgz", tarred(), "an archive"),
    "xz": ("a.log.xz", lzma.compress(LOG.encode()), "an archive"),
    "binary": ("a.nsys-rep", bytes(range(1, 256)), "is not text"),
    "page": ("a.sh", "<!DOCTYPE html>\n<html>Sign in</html>", "a web page"),
    "pointer": ("a.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "empty": ("a.log", "\n", "a.log is empty"),
    "cut arguments": ("a.log", LOG.partition("  seq_length")[0], "cut short"),
    "cut gzip": ("a.gz", gzip.compress(LOG.encode())[:-40], "ended before"),
    "gzip bomb": ("a.gz", gzip.compress(b"\n" * 2**24), "500 times its size"),
    "large toml": ("a.toml", TOML + "#" * limits.FILE_BYTES, "limit of 1,048,576 bytes"),
    "large json": ("ds_config.json", "{#" + "#" * limits.FILE_BYTES, "limit of 1,048,576 bytes"),
    "deep toml": ("a.toml", TOML + "a." * 100_000 + "a = 1", "limit of 32 levels"),
    "deep json": ("a.json", printed_with('"a":{' * 99 + "}" * 99), "limit of 32 levels"),
    "folded blocks": ("a.json", printed_with(FOLDED), "limit of 200,000 values"),
    "here-documents": ("a.sh", "cat <<a " * 9000, "limit of 100,000 steps"),
    "layout": (
        "a.sh",
        SCRIPT.replace("--bf16", f"--pipeline-model-parallel-layout '{'(t)*70000' * 999}'"),
        "too often",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_the_cause(tmp_path, case):
    name, content, words = REFUSED[case]
    with pytest.raises(pipesim.ScenarioError, match=words):
        imported(tmp_path / name, content)


@pytest.mark.parametrize(
    ("limit", "content"), [("LOG_BYTES", LOG), ("SCRIPT_STEPS", "echo " + "{,}" * 40)]
)
def test_reading_stops_at_a_limit(tmp_path, monkeypatch, limit, content):
    monkeypatch.setattr(limits, limit, 500)
    with pytest.raises(pipesim.ScenarioError, match="limit of 500"):
        imported(tmp_path / "job", content)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "log")
    with pytest.raises(pipesim.ScenarioError, match="a pipe"):
        pipesim.import_job(tmp_path / "log")


def test_an_empty_file_beside_a_log_does_no_harm(tmp_path):
    (tmp_path / "job.err").touch()
    both = pipesim.import_job([tmp_path / "job.err", JOBS / "megatron.log"])
    assert both.scenario == pipesim.import_job(JOBS / "megatron.log").scenario
