"""A destination of the user's own, written as the manual describes it."""

PLUGIN = """
from gputrace.exporting import Exporter, Outcome

class Printer(Exporter):
    def __init__(self, address, settings):
        pass

    def encode(self, records):
        return [record.action for record in records]

    def send(self, items):
        print(*items)
        return Outcome()
"""


def test_encode_and_send_are_all_that_an_exporter_needs(python, tmp_path):
    (tmp_path / "printer.py").write_text(PLUGIN)
    (metadata := tmp_path / "printer-1.dist-info").mkdir()
    (metadata / "entry_points.txt").write_text("[gputrace.exporters]\nprinter = printer:Printer\n")
    done = python("""
        import gputrace
        gputrace.configure(export="printer:secret")
        gputrace.trace(len)("")
        gputrace.flush()
        print(*gputrace.stats()["destinations"])
    """)
    assert (done.stdout, done.stderr) == ("len\nprinter\n", "")
