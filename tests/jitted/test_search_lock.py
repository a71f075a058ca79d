import threading

from loopwright.jitted.schedules import _search_lock


def test_a_second_search_for_an_entry_waits_for_the_first(tmp_path):
    path, entered = tmp_path / "family" / "entry.lock", threading.Event()

    def second():
        with _search_lock(path):
            entered.set()

    with _search_lock(path):
        (thread := threading.Thread(target=second)).start()
        assert not entered.wait(0.2)
    assert entered.wait(10)
    thread.join()


def test_a_search_goes_on_where_no_lock_can_be_made(tmp_path):
    (tmp_path / "family").write_text("a file in the folder's place")
    with _search_lock(tmp_path / "family" / "entry.lock"):
        assert (tmp_path / "family").is_file()
