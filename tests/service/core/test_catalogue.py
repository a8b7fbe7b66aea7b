from itertools import permutations

from graphkiln_service.core.catalogue import ranked
from graphkiln_workers.jobs.registry import Announcement, Member, Offer


def member(*targets, version="1", started=0, alive=True):
    offers = [Offer(target=name, compiler_version=version, fingerprint={}) for name in targets]
    return Member(Announcement(worker="w", started=started, offers=offers), alive)


def order(*members):
    """The ranking, which must not depend on the order in which workers were read."""
    (found,) = {
        tuple((offer.target, offer.compiler_version) for offer in ranked(shuffled))
        for shuffled in permutations(members)
    }
    return list(found)


def test_cpu_means_a_workers_own_variant_and_not_the_one_for_older_cpus():
    wide = member("cpu:avx512", "cpu:avx2", "cpu:generic", version="wide")
    wide.announcement.offers[1].fingerprint["features"] = "avx512"
    assert [name for name, _ in order(wide)] == ["cpu:avx512", "cpu:avx2", "cpu:generic"]
    assert order(wide, member("cpu:avx2"))[0] == ("cpu:avx2", "1")


def test_a_specific_variant_comes_before_generic():
    found = order(member("cpu:generic", "cpu:neon"), member("cpu:avx512", "cpu:generic"))
    assert found == [("cpu:avx512", "1"), ("cpu:neon", "1"), ("cpu:generic", "1")]


def test_a_running_worker_comes_before_one_that_has_gone():
    found = order(member("cpu:avx2", alive=False), member("cpu:generic"))
    assert found == [("cpu:generic", "1"), ("cpu:avx2", "1")]


def test_the_compiler_started_last_takes_new_jobs():
    found = order(member("cpu:avx2", version="old"), member("cpu:avx2", version="new", started=5))
    assert found == [("cpu:avx2", "new"), ("cpu:avx2", "old")]
