"""The Arm wheel, in an arm64 Python under QEMU."""

import pytest
from platforms import checks

import forerun

pytestmark = pytest.mark.slow

# The second has no dot product instructions, like a Raspberry Pi 4.
on_each_processor = pytest.mark.parametrize(
    ("processor", "instruction_sets"),
    [("max,pauth-impdef=on", ["neon", "portable"]), ("cortex-a53", ["portable"])],
)
CHOSEN = """
import platform, sys, forerun
print(platform.machine(), forerun.load(sys.argv[1]).info.instruction_set)
"""


def test_the_wheel_is_for_arm(arm):
    assert arm.wheel.name.endswith("-cp312-abi3-linux_aarch64.whl")
    assert "forerun/_native.abi3.so" in checks.names_in(arm.wheel)


@on_each_processor
def test_the_core(arm, processor, instruction_sets):
    assert checks.core_tests_passed(arm, env={"QEMU_CPU": processor}) == instruction_sets


@on_each_processor
def test_one_seed_gives_one_text(arm, tiny_folder, processor, instruction_sets):
    env = {"QEMU_CPU": processor}
    chosen = arm.run(*arm.python, "-c", CHOSEN, tiny_folder, env=env)
    assert chosen.split() == ["aarch64", instruction_sets[0]]
    checks.assert_the_hashes_hold(arm, env=env)


def test_generate(arm, tiny_folder):
    flags = "--seed=3", "--max-tokens=30", "--regex=[a-zé ]{12}[0-9]{4}", "--raw", "--quiet"
    checks.assert_says_what_linux_says(arm, "generate", "Café", "-m", tiny_folder, *flags)


def test_serve(arm, tiny_folder):
    body = {"prompt": [60, 70, 80], "seed": 3, "temperature": 1, "max_tokens": 20}
    with forerun.load(tiny_folder) as model:
        expected = model.generate(**body).text
    assert expected
    checks.assert_serves(arm, tiny_folder, body | {"model": "any"}, expected)
