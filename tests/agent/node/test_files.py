import threading
from concurrent import futures

from agent.node import files


def test_a_reader_of_the_old_file_keeps_all_of_it(tmp_path):
    path = tmp_path / "state.json"
    files.write_atomically(path, b"old")
    with path.open("rb") as reader:
        files.write_atomically(path, b"new")
        assert (reader.read(), path.read_bytes()) == (b"old", b"new")
    assert list(tmp_path.iterdir()) == [path]


def test_a_second_process_gets_the_lock_only_when_the_first_frees_it(tmp_path, caplog):
    path, never, stopped = tmp_path / "state" / "lock", threading.Event(), threading.Event()
    stopped.set()
    with futures.ThreadPoolExecutor() as pool:
        with files.wait_for_lock(path, never, "agent"):
            assert not caplog.messages
            second = pool.submit(files.wait_for_lock, path, never, "agent")
            files.wait_for_lock(path, stopped, "MPS pod").close()
            assert f"another MPS pod holds {path}; waiting for it to end" in caplog.messages
            assert not second.done()
        with second.result():
            files.wait_for_lock(path, stopped, "third").close()
            assert f"another third holds {path}; waiting for it to end" in caplog.messages
