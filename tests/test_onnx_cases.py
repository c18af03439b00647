"""ONNX's node cases. All run through the evaluator, and those of single ops are also compiled.

Set KILNRT_ALL_CASES=1 to compile the cases that spell an op out in others too.
"""

import os
import re

import onnx_cases
import pytest

import kilnrt

# Every case that is in scope but does not pass, with the reason. Each of these is refused with an error.
REFUSED = {
    r"ai_onnx_ml_(array_feature_extractor|binarizer|tree_ensemble_.*)": "classical ML is left to ONNX Runtime",
    r"tfidfvectorizer_.*": "counting n-grams is left to ONNX Runtime",
    r"image_decoder_.*": "decoding image files is no work for a GPU program",
    r"dequantizepacked_.*": "the GGUF block formats are not decoded",
    r"(div|mod)_uint64": "PyTorch cannot divide uint64, and int64 does not hold it",
    r"scan_sum": "the Scan of opset 8 has a batch axis that opset 9 dropped",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "ONNX Runtime disagrees with the case",
}
# These graphs compute log(1 + 8e-18), which is 0, and expect what LogSoftmax itself gives.
UNREACHABLE = r"logsoftmax_small_log_probability_float64_axis_-?\d_expanded(_ver18)?"
SHARES = 16


def share(index, wanted=lambda name: True):
    """Collecting the cases takes seconds, so they are no parameters of their own."""
    cases = [(n, case) for n, case in onnx_cases.all_cases().items() if not onnx_cases.left_out(case) and wanted(n)]
    return cases[index::SHARES]


def is_listed(name):
    return any(re.fullmatch(pattern, name) for pattern in (*REFUSED, UNREACHABLE))


def failures(cases, prepare):
    found = {}
    for name, case in cases:
        try:
            onnx_cases.check(case, prepare)
        except (AssertionError, kilnrt.KilnError) as error:
            found[name] = error
    return found


@pytest.mark.parametrize("index", range(SHARES))
def test_the_evaluator_passes_the_cases(index):
    assert not failures(share(index, lambda name: not is_listed(name)), onnx_cases.evaluated)


@pytest.mark.parametrize("index", range(SHARES))
def test_compiled_programs_pass_the_cases(index):
    def wanted(name):
        return not is_listed(name) and ("expanded" not in name or bool(os.environ.get("KILNRT_ALL_CASES")))

    assert not failures(share(index, wanted), onnx_cases.compiled)


@pytest.mark.parametrize("pattern", REFUSED)
def test_a_listed_case_is_refused(pattern):
    cases = [pair for index in range(SHARES) for pair in share(index, lambda name: re.fullmatch(pattern, name))]
    found = failures(cases, onnx_cases.compiled)
    assert cases and found.keys() == dict(cases).keys()
    assert all("has ops that kilnrt lacks" in str(error) for error in found.values())


def test_an_unreachable_case_gives_what_onnxs_own_evaluator_gives():
    from onnx.reference import ReferenceEvaluator

    cases = [case for name, case in onnx_cases.all_cases().items() if re.fullmatch(UNREACHABLE, name)]
    assert cases
    for case in cases:
        (x,), (expected,) = case.data_sets[0]
        (own,) = ReferenceEvaluator(case.model).run(None, {"x": x})
        assert (own != expected).any()
        assert onnx_cases.compiled(case.model, [x])(x).tolist() == own.tolist()


def test_nine_in_ten_cases_are_not_listed():
    in_scope = [name for name, case in onnx_cases.all_cases().items() if not onnx_cases.left_out(case)]
    assert len(in_scope) > 1500 and sum(map(is_listed, in_scope)) < len(in_scope) / 10
