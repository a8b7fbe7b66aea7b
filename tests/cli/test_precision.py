from graphkiln.report import MixRecord, Precision
from graphkiln_cli.precision import mix_rows, precision_rows
from tests.mixes import SEARCH


def test_the_summary_has_the_schemes_the_metrics_and_the_inputs():
    rows = dict(precision_rows(SEARCH))
    assert rows["layers"].startswith("2 x int16, 1 x int8 by row; 2.00x as fast")
    assert rows["error"].startswith(
        "0.005 by kl for 'logits' and l2 for 'hidden', of 0.01 allowed, on generated inputs only"
    )


def test_the_table_has_the_mixes_that_no_other_beats():
    assert [text for _, text in mix_rows(SEARCH)] == [
        "error    speed-up  outcome    layers",
        "0.0001   1.50x     estimated  3 x int16",
        "0.005    2.00x     chosen     2 x int16, 1 x int8 by row",
        "0.1      3.00x     estimated  3 x int8 by row",
    ]


def test_a_long_table_keeps_its_ends_and_the_chosen_mix():
    mixes = [
        MixRecord(layers={"int16": n}, search_error=n / 100, speed_up=n, is_chosen=n == 2)
        for n in range(1, 51)
    ]
    rows = mix_rows(SEARCH.model_copy(update={"mixes": mixes}))[1:]
    assert [int(text.split()[3]) for _, text in rows] == [1, 2, 8, 15, 22, 29, 36, 43, 50]


def test_a_record_without_metrics_is_in_l2():
    kept = {"requested", "max_error", "search_samples", "held_out_samples", "error", "speed_up"}
    earlier = Precision.model_validate(SEARCH.model_dump(include=kept | {"layers"}))
    assert precision_rows(earlier)[1][1] == "0.005 by l2, of 0.01 allowed, on held-out samples"
