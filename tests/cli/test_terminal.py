from graphkiln.report import Decoding, KernelRecord, Native, OtherNodes, Report, Summary, Timing
from graphkiln_cli.terminal import summary_rows

SUMMARY = Summary(
    verdict="verified",
    target="cpu:avx2",
    nodes_before=9,
    nodes_after=8,
    bytes_before=7,
    bytes_after=6,
    seconds=1,
)
KERNELS = [KernelRecord(name="Linear_0", operators=["MatMul"], nodes=2)]


def shown(native):
    rows = summary_rows(Report(summary=SUMMARY, native=native))
    return [f"{label}: {text}" for label, text in rows if label in ("native", "rest")]


def others(**shares):
    return [OtherNodes(operator=o, nodes=2, reason=f"no {o}", share=s) for o, s in shares.items()]


def test_the_costliest_of_the_rest_are_explained():
    rest = others(Conv=0.3, TopK=0.1, Pad=0.05, Det=0.04)
    assert shown(Native(share=0.51, kernels=KERNELS, others=rest)) == [
        "native: 51% of the time, in 1 kernel",
        "rest: 2 Conv, 30% of the time: no Conv",
        "rest: 2 TopK, 10% of the time: no TopK",
        "rest: 2 Pad, 5% of the time: no Pad",
    ]


def test_what_costs_next_to_nothing_is_not_listed():
    native = Native(share=0.996, kernels=KERNELS, others=others(Shape=0.004))
    assert shown(native) == ["native: 100% of the time, in 1 kernel"]


def test_without_a_profile_there_are_no_shares():
    assert shown(Native(kernels=KERNELS, others=others(Conv=None))) == [
        "native: 1 kernel; the session was not profiled",
        "rest: 2 Conv: no Conv",
    ]


def test_a_session_without_kernels_says_why():
    assert shown(Native(reason="no node suits one", share=0, others=others(Conv=1))) == [
        "native: no kernels: no node suits one",
        "rest: 2 Conv, 100% of the time: no Conv",
    ]
    assert shown(None) == []


def test_a_decoder_has_its_caches_in_a_line_and_its_tokens_a_second():
    shapes = {"ids": [1, 1]} | {f"past.{n}.key": [1, 3, 64, 8] for n in range(60)}
    figures = {"speed_up": 2.5, "low": 2, "high": 3, "rounds": 9, "is_sample": False}
    step = Timing(original_ms=25, compiled_ms=10, input_shapes=shapes, **figures)
    decoding = Decoding(tokens=64, step=step, prefill=step)
    rows = dict(summary_rows(Report(summary=SUMMARY, timing=step, decoding=decoding)))
    assert rows["speed"].endswith("at ids:1,1 60 x past.*:1,3,64,8)")
    assert rows["decoding"] == "40 -> 100 tokens a second (2.50x), with 64 in the cache"
    assert rows["prefill"] == "2,560 -> 6,400 tokens a second (2.50x), for a prompt of 64"
