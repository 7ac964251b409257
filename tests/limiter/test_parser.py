"""The limiter's reading of its two files, under sanitizers. `make fuzz` runs this for longer."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import gpudeck.limiter
from tests.limiter.standin import compile_c
from tests.unit.test_parsers import spoilt_text

SOURCE = Path(gpudeck.limiter.__file__).with_name("c")
FIRST, SECOND = (f"GPU-{n}1234567-89ab-cdef-0123-456789abcdef" for n in "01")
NAMES, SIZES = f"{FIRST},runtime.nvidia.com/gpu={SECOND}", "1024,2048"
UUID = re.compile(r"GPU-((?:-?[0-9a-fA-F]{2}){16})")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    files = Path(__file__).with_name("read_cards.c"), SOURCE / "cards.c"
    flags = f"-iquote{SOURCE}", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    return compile_c(tmp_path_factory.mktemp("parser") / "read-cards", *flags, *files)


def digits_of(text):
    return (found := UUID.match(text)) and found[1].replace("-", "").lower()


def expected_bytes(names, sizes, asked):
    names, sizes = (each[:8191].partition("\0")[0].split(",") for each in (names, sizes))
    for position, (name, size) in enumerate(zip(names, sizes, strict=False)):
        is_all = names[position:] == ["all"]
        if digits_of(asked) and (is_all or digits_of(name.split("=", 1)[-1]) == digits_of(asked)):
            return min(2**64 - 1, int(re.match("[0-9]*", size)[0][:100] or 0) << 20)
    return 0


@given(
    st.just(NAMES) | spoilt_text(NAMES) | spoilt_text("all"),
    st.just(SIZES) | spoilt_text(SIZES),
    spoilt_text(SECOND).map(lambda text: text.replace("\0", "")),
)
@example("," * 8180 + FIRST, "," * 8180 + "9" * 99, "GPU-")
@example(NAMES, "9" * 99, "GPU-0")
def test_any_text_gives_the_limit_that_it_states_or_none(program, names, sizes, asked):
    (program.parent / "cards").write_text(names)
    (program.parent / "memory-mib").write_text(sizes)
    command, environment = (
        [program, FIRST, SECOND, asked],
        os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
    )
    ran = subprocess.run(command, cwd=program.parent, env=environment, capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")
    expected = [expected_bytes(names, sizes, each) for each in command[1:]]
    assert list(map(int, ran.stdout.split())) == expected
