from graphkiln.search.precision.ladder import Trade, ladder
from graphkiln.search.precision.mixer import Layer


def test_the_ladder_buys_time_at_the_lowest_price_first():
    a, b = (Layer("linear", (name,), ()) for name in "ab")
    trades = {
        a: [Trade("fast", 10, 100), Trade("exact", 8, 1), Trade("worse than both", 7, 50)],
        b: [Trade("fast", 10, 20)],
    }
    assert ladder(trades) == [{}, {a: "exact"}, {a: "exact", b: "fast"}, {a: "fast", b: "fast"}]
