"""A stop signal ends the run wherever it lands, and never cuts a clean-up short."""

import os
import signal
import time
import weakref
from contextlib import suppress
from pathlib import Path

import pytest

from mprewrite.cli.signals import stopping_on_signals
from mprewrite.formats.folders import temporary_folder

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@pytest.fixture(autouse=True)
def own_handlers():
    usual = {number: signal.signal(number, signal.SIG_DFL) for number in (*STOP_SIGNALS, signal.SIGALRM)}
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in usual.items():
        signal.signal(number, handler)


def stop():
    signal.raise_signal(signal.SIGTERM)


def stop_in_a_finalizer():
    weakref.finalize(set(), stop)


def stop_in_a_library_that_catches_it():
    with suppress(BaseException):
        stop()


def stop_in_a_library_that_raises_its_own_error():
    try:
        stop()
    except BaseException as error:
        raise ImportError("initialization failed") from error


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "send", [stop, stop_in_a_finalizer, stop_in_a_library_that_catches_it, stop_in_a_library_that_raises_its_own_error]
)
def test_one_signal_is_enough(send):
    with pytest.raises(KeyboardInterrupt), stopping_on_signals():
        send()
        time.sleep(30)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_more_signals_cut_short_neither_the_clean_up_nor_the_last_message(number):
    done = []
    with pytest.raises(KeyboardInterrupt), stopping_on_signals():
        try:
            signal.raise_signal(number)
        finally:
            try:
                raise FileNotFoundError
            except OSError:
                signal.raise_signal(number)
            time.sleep(0.2)
            done.append("clean-up")
    assert done == ["clean-up"] and signal.getsignal(number) is signal.SIG_IGN


def test_folder_goes_whole_however_often_its_removal_is_interrupted(tmp_path, monkeypatch):
    unlink = os.unlink

    def interrupted_unlink(*arguments, **keywords):
        unlink(*arguments, **keywords)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), temporary_folder("copy", tmp_path) as folder:
        for name in "abc":
            Path(folder, name).touch()
        patch.setattr(os, "unlink", interrupted_unlink)
    assert not os.listdir(tmp_path)


def test_errors_pass_and_an_ignored_signal_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with pytest.raises(KeyError), stopping_on_signals():
        signal.raise_signal(signal.SIGHUP)
        raise KeyError
