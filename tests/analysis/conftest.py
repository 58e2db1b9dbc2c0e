import json

import pytest

from gputrace.cli.main import main

from support.saving import save


@pytest.fixture
def gputrace_command(monkeypatch, capsys, tmp_path):
    """Run the command in this process, which saves a start-up for each case, and return what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments, status=0):
        monkeypatch.setattr("sys.argv", ["gputrace", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        printed = capsys.readouterr()
        assert status in (None, exit_.value.code), printed
        if status == 2:
            assert (printed.out, printed.err.count("\n")) == ("", 1)
            return printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


@pytest.fixture
def report(gputrace_command, tmp_path_factory):
    """Save records, and run `gputrace report` on them."""
    return lambda records, *flags, **options: gputrace_command(
        "report", save(tmp_path_factory.mktemp("traces"), records), *flags, **options
    )


@pytest.fixture
def says(report):
    """The report's text, with its line breaks and padding taken out."""
    return lambda *arguments: " ".join(report(*arguments).split())


@pytest.fixture
def diff(gputrace_command, tmp_path_factory):
    def diff(before, after, *flags, **options):
        paths = (save(tmp_path_factory.mktemp("run"), records) for records in (before, after))
        return gputrace_command("diff", *paths, *flags, **options)

    return diff
