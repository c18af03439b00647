"""Every Paddle op against Paddle itself, in both forms of program."""

import functools
import re
from pathlib import Path

import pytest
from paddle_cases import CASES, IMAGE, F
from paddle_legacy_cases import GPU_ONLY, LEGACY
from paddle_support import answers, assert_same, evaluated, paddle, save, without_paddle

import kilnrt
from kilnrt.frontends.paddle import OPS
from kilnrt.frontends.paddle.legacy_table import FORMS
from kilnrt.frontends.paddle.programs import read_program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = {"pir": CASES, "legacy": LEGACY | GPU_ONLY}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A case's files, and Paddle's answers."""
    folder = tmp_path_factory.mktemp("paddle")

    @functools.cache
    def saved(form, name):
        case, prefix = ALL[form][name], folder / (form + re.sub(r"\W", "_", name))
        wanted = save(prefix, case.function, case.inputs, form == "legacy", case.batched, run=not case.spelled)
        return prefix, save(f"{prefix}_spelled", case.spelled, case.inputs) if case.spelled else wanted

    return saved


def ranged(case):
    """The inputs, the first with a range of batch sizes if the case allows one."""
    first, *rest = case.inputs
    if not case.batched:
        return [kilnrt.Input(x.shape, example=x) for x in case.inputs]
    batch = kilnrt.Dim("batch", min=len(first), opt=len(first), max=2 * len(first))
    return [kilnrt.Input((batch, *first.shape[1:]), example=first), *rest]


@pytest.mark.parametrize("name", CASES)
def test_a_pir_program_compiles_and_matches(name, saved):
    case, (prefix, wanted) = CASES[name], saved("pir", name)
    fast = kilnrt.compile(without_paddle(prefix), ranged(case), device="cpu")
    assert_same(fast(*case.inputs), wanted)
    if case.batched:
        larger = [case.inputs[0].repeat(2, 0)[1:], *case.inputs[1:]]
        assert_same(fast(*larger), answers(prefix, larger))


@pytest.mark.parametrize("name", ALL["legacy"])
def test_a_legacy_program_matches(name, saved):
    prefix, wanted = saved("legacy", name)
    assert_same(evaluated(without_paddle(prefix), ALL["legacy"][name].inputs), wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, 2, 2),
        lambda x: F.max_pool2d(x, 2, 3, 1, return_mask=True, ceil_mode=True),
        lambda x: F.interpolate((x.abs() * 50).cast("uint8"), [9, 5], mode="bilinear"),
    ],
)
def test_settings_that_pytorch_reads_otherwise_run_in_paddle(function, tmp_path):
    wanted = save(tmp_path / "model", function, [IMAGE])
    assert_same(evaluated(tmp_path / "model", [IMAGE]), wanted)


def test_the_cases_hold_every_op_of_paddles_own_converter(saved):
    programs = [without_paddle(saved(form, name)[0]).path for form, cases in ALL.items() for name in cases]
    written = {name for path in programs for name in read_program(path.read_bytes(), path.suffix).op_names}
    listed = set(Path(__file__).with_name("paddle_converter_ops.txt").read_text().split())
    assert len(listed) == 174 and not listed - written


def test_no_legacy_op_is_taken_for_the_pir_op_of_its_name():
    legacy = {described.type for described in paddle.base.framework.get_all_op_protos()}
    assert legacy & OPS.ops.keys() - FORMS.keys() == {"while", "generate_proposals"}  # Whose attributes do not bind.
    assert {form.op for form in FORMS.values()} <= OPS.ops.keys()


def test_the_legacy_table_names_slots_that_paddle_has():
    for described in paddle.base.framework.get_all_op_protos():
        if form := FORMS.get(described.type):
            slots = {slot.name for slot in (*described.inputs, *described.outputs)}
            assert set(re.findall(r"\w+", f"{form.inputs} {form.outputs}")) <= slots, described.type
