"""Finding and reading Paddle's files, and what a bad one is told."""

import json
import pickle
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from paddle_cases import CASES, IMAGE, F, case, normal, parameter
from paddle_legacy_cases import LEGACY
from paddle_support import answers, assert_same, evaluated, save, without_paddle
from support import python

import kilnrt
from kilnrt.core import limits
from kilnrt.frontends.paddle import read, schema

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def network(x, width=3):
    y = F.conv2d(x, parameter(normal(width, 4, 3, 3), "filter"), parameter(normal(width), "shift"), padding=1)
    return F.max_pool2d(y, 2).reshape([0, -1])[:, 1:].clip(max=4.0)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for suffix in (".json", ".pdmodel"):
        save(folder / suffix / "inference", network, [IMAGE], suffix == ".pdmodel", batched=True, run=False)
    return folder


@pytest.fixture(params=[".json", ".pdmodel"])
def program(request, originals, tmp_path):
    return shutil.copytree(originals / request.param, tmp_path / "my model 模型") / f"inference{request.param}"


def parameters(program):
    return program.with_suffix(".pdiparams")


def wanted(program):
    return answers(program.with_suffix(""), [IMAGE], program.suffix == ".pdmodel")


def refused(path, match):
    with pytest.raises(kilnrt.KilnError, match=match):
        kilnrt.explain(path, [IMAGE])


def test_a_file_a_prefix_and_a_folder_name_the_same_model(program):
    expected = wanted(program)
    (program.parent / "config.json").write_text('{"labels": []}')
    (program.parent / f"._{program.name}").write_bytes(b"\0\5\26\7")
    for path in (program, parameters(program), program.with_suffix(""), program.parent, f"{program.parent}/"):
        assert_same(evaluated(path, [IMAGE]), expected)


def test_a_prefix_may_hold_dots(program):
    expected = wanted(program)
    for path in (program, parameters(program)):
        path.rename(path.with_name(f"net_v1.5{path.suffix}"))
    assert_same(evaluated(program.with_name("net_v1.5"), [IMAGE]), expected)


def test_a_pair_names_other_parameters(program, tmp_path):
    other = save(tmp_path / "other", network, [IMAGE], program.suffix == ".pdmodel", batched=True)
    assert_same(kilnrt.compile((program, tmp_path / "other.pdiparams"), [IMAGE], device="cpu")(IMAGE), other)


def test_the_names_of_paddle_1(originals, tmp_path):
    source = originals / ".pdmodel" / "inference.pdmodel"
    shutil.copy(source, tmp_path / "__model__")
    shutil.copy(parameters(source), tmp_path / "__params__")
    assert_same(evaluated(tmp_path, [IMAGE]), wanted(source))


def test_json_as_an_editor_saves_it(originals, tmp_path):
    source = originals / ".json" / "inference.json"
    text = json.dumps(json.loads(source.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "edited.json").write_text(text, "utf-8-sig")
    shutil.copy(parameters(source), tmp_path / "edited.pdiparams")
    fast = kilnrt.compile(tmp_path, [IMAGE], device="cpu")
    assert_same(fast(IMAGE), wanted(source))
    assert fast.report.reference.endswith("in Paddle 3.3.1")


def test_no_paddle_is_needed(program, tmp_path):
    np.savez(tmp_path / "data.npz", x=IMAGE, y=wanted(program)[0])
    code = """if True:
        import sys
        from importlib.machinery import PathFinder
        find = PathFinder.find_spec
        PathFinder.find_spec = lambda name, *rest: None if name == "paddle" else find(name, *rest)
        import kilnrt, numpy
        data = numpy.load(sys.argv[2])
        fast = kilnrt.compile(sys.argv[1], [data["x"]], device="cpu")
        numpy.testing.assert_allclose(fast(data["x"]), data["y"], atol=1e-4)
        print(fast.report.reference)"""
    done = python("-c", code, program, tmp_path / "data.npz")
    assert "kilnrt's evaluator" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html>", "web page"),
        (pickle.dumps({}, 4), "pickle"),
    ],
)
def test_something_else_in_place_of_either_file(program, content, cause):
    for path in (parameters(program), program):
        path.write_bytes(content)
        refused(program.parent, f"{path.name}.* {cause}")


def test_a_truncated_program(program):
    program.write_bytes(program.read_bytes()[: program.stat().st_size // 2])
    refused(program, "cut short")


def test_truncated_parameters_at_every_length(program):
    whole = parameters(program).read_bytes()
    for length in range(1, len(whole)):
        parameters(program).write_bytes(whole[:length])
        with pytest.raises(kilnrt.KilnError, match="cut short"):
            read(program)


def test_the_parameters_of_another_model(program, tmp_path):
    own = parameters(program).read_bytes()
    save(tmp_path / "other", lambda x: network(x, 5), [IMAGE], run=False)
    shutil.copy(tmp_path / "other.pdiparams", parameters(program))
    refused(program, r"does not belong to inference.*float32\[5.*float32\[3")
    parameters(program).write_bytes(own * 2)
    refused(program, f"does not belong to inference.* {len(own)} bytes follow")
    parameters(program).unlink()
    refused(program, "inference.pdiparams does not exist")


def test_a_size_in_the_parameters_is_checked_before_it_is_believed(program):
    described = schema.message("Tensor")(dtype=5, shape=[2**40, 2**40]).SerializeToString()
    parameters(program).write_bytes(struct.pack("<IQII", 0, 0, 0, len(described)) + described)
    refused(program, "impossible shape")


def test_the_wrong_kind_of_file(program):
    program.write_bytes(parameters(program).read_bytes())
    refused(program, "holds parameters")
    program.write_bytes(b"\x08\x08\x12\x07pytorch")
    refused(program, "looks like an ONNX model")
    program.write_text('{"hidden_size": 768}')
    refused(program, "JSON, but not a Paddle program")
    parameters(program).rename(checkpoint := program.with_suffix(".pdparams"))
    refused(checkpoint, "training checkpoint.*paddle.jit.save")


def test_a_folder_with_no_model_or_several(program):
    for path in (program, parameters(program)):
        shutil.copy(path, path.with_stem("second"))
    refused(program.parent, "several Paddle programs.*inference.*second")
    (empty := program.parent / "empty").mkdir()
    refused(empty, "holds no Paddle program")


def test_deep_nesting_is_refused(originals, tmp_path):
    file = json.loads((originals / ".json" / "inference.json").read_text())
    op = {"#": "2.yield"}
    for _ in range(limits.BODY_DEPTH.most + 1):
        op = {"#": "1.while", "regions": [{"blocks": [{"ops": [op]}]}]}
    file["program"]["regions"][0]["blocks"][0]["ops"].append(op)
    (path := tmp_path / "deep.json").write_text(json.dumps(file))
    refused(path, "limit of 32 levels")
    path.write_text('{"base_code":' + '{"a":' * 100_000)
    refused(path, "nested too deeply")


@pytest.mark.parametrize("what", ["ops", "variables"])
def test_too_large_a_legacy_program_is_refused(originals, tmp_path, what):
    limit = limits.NODES if what == "ops" else limits.VARIABLES
    message = schema.parse("Program", (originals / ".pdmodel" / "inference.pdmodel").read_bytes())
    for _ in range(limit.most):
        getattr(message.blocks[0], what).add()
    (path := tmp_path / "large.pdmodel").write_bytes(message.SerializeToString())
    refused(path, f"limit of {limit.most:,}")


@pytest.mark.parametrize("op", [{"#": "1.relu"}, {"#": "1.relu", "O": []}])
def test_too_large_a_pir_program_is_refused(originals, tmp_path, op):
    file = json.loads((originals / ".json" / "inference.json").read_text())
    file["program"]["regions"][0]["blocks"][0]["ops"] += [op] * limits.NODES.most
    (path := tmp_path / "large.json").write_text(json.dumps(file))
    refused(path, "limit of 200,000 nodes")


@pytest.mark.parametrize(
    ("shape", "cause"), [(2**31, "attribute 'shape' is damaged"), ([2**31], "limit of 2,147,483,647 elements")]
)
def test_a_damaged_size_is_not_filled(originals, tmp_path, shape, cause):
    source = shutil.copytree(originals / ".json", tmp_path / "model") / "inference.json"
    file = json.loads(source.read_text())
    full = next(op for op in file["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == "1.full")
    next(attribute for attribute in full["A"] if attribute["N"] == "shape")["AT"]["D"] = shape
    source.write_text(json.dumps(file))
    refused(source, cause)


def test_a_block_that_holds_itself(tmp_path):
    case = LEGACY["while, fixed"]
    save(tmp_path / "loop", case.function, case.inputs, legacy=True, run=False)
    message = schema.parse("Program", (path := tmp_path / "loop.pdmodel").read_bytes())
    message.blocks[1].ops.append(next(op for op in message.blocks[0].ops if op.type == "while"))
    path.write_bytes(message.SerializeToString())
    refused(path, "block 1, which is missing or belongs to another op")


def test_paddle_2_reverses_a_slice_with_the_end_minus_1(tmp_path):
    save(tmp_path / "flip", lambda x: x[:, ::-1], [IMAGE], legacy=True, run=False)
    message = schema.parse("Program", (path := tmp_path / "flip.pdmodel").read_bytes())
    message.writer.number = 2_006_002
    (ends,) = [item for op in message.blocks[0].ops for item in op.attributes if item.name == "ends"]
    (ends.ints or ends.longs)[0] = -1
    path.write_bytes(message.SerializeToString())
    fast = kilnrt.compile(path, device="cpu")
    assert_same(fast(IMAGE), IMAGE[:, ::-1])
    assert "misreads the reversed slices" in fast.report.reference


def test_damage_that_crashes_paddle_does_not_end_the_process(originals, tmp_path):
    """Found by fuzzing. An input's shape is also in its type, which is where kilnrt reads it."""
    source = shutil.copytree(originals / ".json", tmp_path / "model") / "inference.json"
    expected, file = wanted(source), json.loads(source.read_text())
    (data,) = [op for op in file["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] == "1.data"]
    data["A"] = [attribute for attribute in data["A"] if attribute["N"] != "shape"]
    source.write_text(json.dumps(file))
    fast = kilnrt.compile(source, [IMAGE], device="cpu")
    assert_same(fast(IMAGE), expected)
    assert "cannot serve: it crashed" in fast.report.reference


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    -(2**63),
    1.5,
    "",
    "1.while",
    "1.if",
    "p",
    "0.t_vec",
    [],
    [[]],
    {},
    {"#": "x"},
]


def mutated_json(data, chance):
    """Replaces, drops or repeats one part, so that the result is still JSON."""
    places, pending = [], [tree := json.loads(data)]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    (parent, key), (other, other_key) = chance.sample(places, 2)
    if chance.random() < 0.2:
        del parent[key]
    else:
        parent[key] = chance.choice([*ODD_VALUES, *[json.loads(json.dumps(other[other_key]))] * 8])
    return json.dumps(tree).encode()


def mutated_bytes(data, chance):
    data, at = bytearray(data), chance.randrange(len(data))
    data[at] = chance.choice([0, 1, 127, 128, 255, data[at] ^ 1 << chance.randrange(8)])
    return bytes(data)


def mutated_message(data, chance):
    """Changes one op, so that the result is still a protobuf message."""
    message = schema.parse("Program", data)
    ops = chance.choice(message.blocks).ops
    op, other = chance.choice(ops), chance.choice(ops)
    items = chance.choice([ops, op.inputs, op.outputs, op.attributes])
    change = chance.randrange(4)
    if change == 0 and items:
        del items[chance.randrange(len(items))]
    elif change == 1 and op.attributes:
        chance.choice(op.attributes).kind = chance.randrange(19)
    elif change == 2 and op.inputs:
        chance.choice(op.inputs).variables[:] = [chance.choice(message.blocks[0].variables).name] * chance.randrange(3)
    else:
        op.type = other.type
    return message.SerializeToString()


def fuzz(path, mutate, inputs, rounds, seed=0):
    """A damaged model either runs or gets a `KilnError`. Returns how many got one."""
    original, chance, refusals = path.read_bytes(), random.Random(seed), 0
    for _ in range(rounds):
        path.write_bytes(mutate(original, chance))
        try:
            evaluated(without_paddle(path), inputs)
        except kilnrt.KilnError:
            refusals += 1
    path.write_bytes(original)
    return refusals


FUZZED = {
    "network/pir.json": case(network, IMAGE),
    "network/legacy.pdmodel": case(network, IMAGE),
    "branches/pir.json": CASES["if, taken"],
    "branches/legacy.pdmodel": LEGACY["if, taken"],
}


def save_fuzzed(folder):
    for name, model in FUZZED.items():
        path = Path(folder, name)
        is_legacy = path.suffix == ".pdmodel"
        save(path.with_suffix(""), model.function, model.inputs, is_legacy, model.batched, run=False)
        if is_legacy:
            message = schema.parse("Program", path.read_bytes())
            for attribute in (item for block in message.blocks for op in block.ops for item in op.attributes):
                if attribute.name == "op_callstack":
                    del attribute.strings[:]
            path.write_bytes(message.SerializeToString())


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    """The same bytes everywhere, so that a seed means the same mutations. Paddle's names count on through a process."""
    folder = tmp_path_factory.mktemp("fuzzed")
    done = python("-c", "import sys, test_paddle_files as tests; tests.save_fuzzed(sys.argv[1])", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", FUZZED)
def test_fuzzed_files(fuzzed, name):
    program = fuzzed / name
    assert b".py" not in program.read_bytes()
    damages = [(program, mutated_json if program.suffix == ".json" else mutated_message)]
    if name.startswith("network"):
        damages += [(program, mutated_bytes), (parameters(program), mutated_bytes)]
    for path, mutate in damages:
        assert 0 < fuzz(path, mutate, FUZZED[name].inputs, 300) < 300
