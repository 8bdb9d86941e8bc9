"""A timings CSV, however it was saved."""

import pytest

from pipesim import ScenarioError
from pipesim.calibration.timings import read_timings

CLEAN = """op,dtype,shape,device_us,eager_us
linear,bf16,m=128 n=128 k=128,3.423,13.5
linear,fp32,m=8192 n=8192 k=8192,20579.489,
"""
FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("20579.489", '"20,579.489"'),
    "capitals": CLEAN.upper().replace("_", " "),
    "spaces": CLEAN.replace(",", " , ").replace("=", " = "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "a title": "My timings\n\n" + CLEAN,
    "lines in one cell": "".join(f'"{line}"\n' for line in CLEAN.splitlines()),
    "a repeated header": CLEAN + CLEAN.splitlines()[0],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_timings(tmp_path, form):
    (path := tmp_path / "timings.csv").write_bytes(FORMS[form].encode())
    small, large = read_timings(path)
    assert (small.op, small.dtype, small.shape) == ("linear", "bf16", dict.fromkeys("mnk", 128))
    assert (small.device_s, small.eager_s) == pytest.approx((3.423e-6, 13.5e-6))
    assert (large.device_s, large.eager_s) == (pytest.approx(20579.489e-6), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("op;dtype;shape;device_us\ngelu;bf16;rows=1 width=1;1,234", "csv:2: .*decimals or thous"),
        (CLEAN.replace(".", ","), "csv:2: has more cells"),
        (CLEAN.replace("13.5", '"13,5"'), "csv:2: .*decimals or thousands"),
        (CLEAN.replace("eager_us", "device_us"), "more than one column 'device_us'"),
        (CLEAN.replace("eager_us", "warm_up"), "csv:2: warm_up is '13.5'"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, text, message):
    (path := tmp_path / "timings.csv").write_text(text)
    with pytest.raises(ScenarioError, match=message):
        read_timings(path)
