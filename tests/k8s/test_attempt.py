"""The files that attempts leave."""

from funnelrank.kubernetes.attempt import Attempt


def test_an_attempts_end_removes_all_but_the_newest_hundred_attempts_and_no_other_file(tmp_path):
    (tmp_path / "2020-notes.log").write_text("the user's own")
    attempts = [Attempt(str(tmp_path), ["cycle"]) for _ in range(103)]
    attempts.sort(key=lambda attempt: attempt.name)
    for attempt in attempts:
        attempt.log.write_text("output")
        attempt.record_end(0, None)
    kept = {f"{attempt.name}.{suffix}" for attempt in attempts[3:] for suffix in ("log", "json")}
    assert {file.name for file in tmp_path.iterdir()} == kept | {"2020-notes.log"}


def test_an_attempt_whose_clock_is_behind_keeps_its_own_end(tmp_path):
    for _ in range(100):
        (tmp_path / f"{Attempt(str(tmp_path), []).name}.json").touch()
    behind = Attempt(str(tmp_path), ["cycle"], "20200101T000000.000000-abcd")
    behind.record_end(0, None)
    assert behind.has_succeeded()
