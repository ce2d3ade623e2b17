"""The queue's rules, on both databases."""

import time
from contextlib import closing

import pytest

from pharia_host.calls.held import InputWithFiles
from pharia_host.config.settings import Settings
from pharia_host.errors import Conflict, HostError, NotFound, Overloaded, TooLarge, Unavailable
from pharia_host.jobs.job import Failure, Job, Key
from pharia_host.jobs.queue import MOST_CRASHES, JobQueue, KeyReused, NoCode, Survey
from tests.support.postgres import running_postgres

ANN = ("ann", "team")
BRIEF = 1e-6


@pytest.fixture(scope="module")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def replica(request, tmp_path):
    """Opens the test's one queue again, with limits of its own."""
    url = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else None
    opened = []

    def open_queue(**limits):
        opened.append(JobQueue(Settings(data_dir=tmp_path, store_url=url, limits=limits)))
        return opened[-1]

    yield open_queue
    for queue in opened:
        queue.close()


def add(queue, owner="ann", key=(None, None), input=b"{}", start=False):
    return queue.add(Job(owner, "team", "pay", "sha256:1", "{}", *key), input, b"code", start=start)


def swept(queue):
    time.sleep(0.003)  # SQLite's clock counts milliseconds.
    return queue.sweep()


@pytest.fixture(autouse=True)
def _no_delay_after_a_crash(monkeypatch):
    monkeypatch.setattr("random.random", lambda: 0)


def test_reading_an_unused_queue_makes_no_file(tmp_path):
    queue = JobQueue(Settings(data_dir=tmp_path))
    assert queue.survey() == Survey()
    assert queue.page("ann", None, None, None, 10) == []
    assert queue.earlier("ann", Key("a", "b")) is None
    assert list(tmp_path.iterdir()) == []


def test_projects_that_share_the_default_folder_keep_their_jobs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("PHARIA_DATA_DIR", str(tmp_path))

    def queue_of(project):
        (tmp_path / project).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / project)
        return closing(JobQueue(Settings()))

    with queue_of("shop") as first, queue_of("bank") as other, queue_of("shop") as restarted:
        add(first)
        assert (other.survey().queued, restarted.survey().queued) == (0, 1)


def test_a_finished_jobs_input_is_gone_from_the_disk(tmp_path):
    with closing(JobQueue(Settings(data_dir=tmp_path))) as queue:
        queue.finish(add(queue, input=b"Meier" * 9999, start=True), b"1")
    assert not any(b"Meier" in file.read_bytes() for file in tmp_path.iterdir())


def test_a_folder_that_cannot_be_looked_into_is_named(tmp_path):
    queue = JobQueue(Settings(data_dir=tmp_path / ("long" * 99)))
    for use in (queue.survey, lambda: queue.get("ann", "1"), lambda: add(queue)):
        with pytest.raises(Unavailable, match="choose another --data-dir"):
            use()


def test_a_cluster_of_machines_needs_postgres(tmp_path):
    with pytest.raises(HostError, match="store-url"):
        add(JobQueue(Settings(data_dir=tmp_path), one_machine=False))


def test_another_replica_gets_the_input_its_files_and_the_code(replica):
    job = add(replica(), input=InputWithFiles.of(b'{"a": 1}', {"reference": b"\0\xff"}))
    other = replica()
    assert other.waiting(1) == [ANN]
    assert other.claim(ANN, 1).id == job.id
    assert other.claim(ANN, 1) is None
    assert (other.input(job), other.input(job).files) == (b'{"a": 1}', {"reference": b"\0\xff"})
    assert other.code(job.digest) == b"code"
    with pytest.raises(NoCode):
        other.add(Job(*ANN, "pay", "sha256:2", "{}", None, None), b"{}", None, start=False)


def test_a_replica_that_lost_its_lease_can_neither_act_nor_finish(replica):
    frozen, other = replica(job_lease_time=BRIEF), replica()
    stale = add(frozen, start=True)
    assert [job.status for job in swept(other)] == ["queued"]
    fresh = other.claim(ANN, MOST_CRASHES)
    assert not frozen.mark_act(stale, False)
    assert frozen.finish(stale, b"1") is None
    assert frozen.release(stale, 0, counts=True) is None
    assert other.renew([stale.lease, fresh.lease]) == {fresh.lease}
    assert other.mark_act(fresh, False)
    assert other.output(other.finish(fresh, b"2")) == b"2"


def test_a_job_that_has_acted_is_never_queued_again(replica):
    queue = replica(job_lease_time=BRIEF)
    drained, crashed = add(queue, start=True), add(queue, start=True)
    assert queue.mark_act(drained, False)
    assert queue.mark_act(crashed, False)
    assert queue.release(drained, 0, counts=False).status == "interrupted"
    assert [(job.id, job.status) for job in swept(queue)] == [(crashed.id, "interrupted")]
    assert queue.waiting(MOST_CRASHES) == []


def test_a_job_that_kills_its_host_is_given_up(replica):
    queue = replica(job_lease_time=BRIEF)
    job = add(queue)
    while queue.claim(ANN, MOST_CRASHES):
        swept(queue)
    job = queue.get("ann", job.id)
    assert (job.status, job.attempts) == ("failed", 4)
    assert "died 4 times" in job.error.message


def test_a_cancelled_job_cannot_act_and_an_approved_one_cannot_be_cancelled(replica):
    queue = replica()
    job, approved = add(queue, start=True), add(queue, start=True)
    assert queue.cancel(job.id).status == "cancelled"
    assert not queue.mark_act(job, False)
    queue.mark_act(approved, True)
    with pytest.raises(Conflict, match="approved"):
        queue.cancel(approved.id)


def test_a_key_is_its_owners_and_is_free_again_after_a_failure_without_an_act(replica):
    queue, key, failure = replica(), Key("key", "input"), Failure(503, "transient", "Down.\0")
    first = add(queue, key=key, start=True)
    assert add(queue, key=key).id == first.id != add(queue, "bob", key=key).id
    with pytest.raises(KeyReused):
        add(queue, key=Key("key", "other input"))
    queue.finish(first, failure)
    second = add(queue, key=key, start=True)
    assert second.id != first.id
    queue.mark_act(second, False)
    queue.finish(second, failure)
    assert queue.earlier("ann", key).error == failure


def test_results_and_keys_expire_and_give_their_room_back(replica):
    queue, key = replica(job_keep_time=BRIEF), Key("key", "input")
    queue.finish(job := add(queue, key=key, start=True), b"1")
    time.sleep(0.003)
    with pytest.raises(NotFound, match="job-keep-time"):
        queue.get("ann", job.id)
    queue.cancel(add(queue, key=Key("key", "other input")).id)
    swept(queue)
    assert queue.survey() == Survey()


@pytest.mark.parametrize("limit", [{"queued_jobs": 8}, {"job_storage": 8 * 1026}])
def test_one_caller_who_fills_the_queue_leaves_others_a_share(replica, limit):
    queue = replica(**limit)
    for _ in range(8):
        add(queue)
    with pytest.raises(Overloaded, match=next(iter(limit)).replace("_", "-")):
        add(queue)
    add(queue, "bob")
    queue.claim(ANN, 1)
    assert queue.waiting(1) == [("bob", "team"), ANN]


def test_results_that_fill_the_storage_hold_back_their_owners_jobs(replica):
    queue = replica(job_storage=5000)
    with pytest.raises(TooLarge):
        add(queue, input=bytes(5000))
    job, _, _ = add(queue, start=True), add(queue), add(queue, "bob")
    queue.finish(job, bytes(5000))
    assert queue.waiting(1) == [("bob", "team")]


def test_pages_hold_each_job_once_the_newest_first(replica):
    queue = replica()
    ids = [add(queue, start=number == 1).id for number in range(5)][::-1]
    add(queue, "bob")

    def page(*arguments):
        return [job.id for job in queue.page("ann", *arguments)]

    assert page(None, None, None, 3) + page(["team"], None, ids[2], 3) == ids
    assert page(None, "running", None, 3) == [ids[3]]
    assert page([], None, None, 3) == page(["other"], None, None, 3) == []
