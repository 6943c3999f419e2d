from html.parser import HTMLParser

import numpy as np

from tcgl_jax.reports.images import to_image_url
from tcgl_jax.reports.run_report import CaptionedImage, Report, write_report


class ParsedPage(HTMLParser):
    """Collects the tag names, the `src` attributes and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text_nodes = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name == "src"]

    def handle_data(self, data):
        self.text_nodes.append(data)


def test_write_report_escapes_names_and_embeds_images(tmp_path):
    unsafe_name = '"><script>é & $x^$ {{ 1 }}'
    image = CaptionedImage(to_image_url(np.zeros((4, 4, 3), np.uint8)), unsafe_name, unsafe_name)
    report = Report(
        title=unsafe_name,
        results={"top1": 0.5, "baseline_top1": 0.25, "baseline": "untrained"},
        config={"data.path": unsafe_name},
        metrics=[{"step": 1, "loss": 2.0, "validation_loss": 3.0}],
        neighbors=[[image]],
        activation_maps=[image],
        # In a Jinja template, a class named "items" could shadow `dict.items`.
        confusion={unsafe_name: {unsafe_name: 3, "items": 1}, "items": {"items": 2}},
        skipped_videos={unsafe_name: "empty"},
    )
    write_report(report, tmp_path / "report.html")
    page = ParsedPage(tmp_path / "report.html")
    assert "script" not in page.tags
    assert len(page.sources) == 3
    assert all(source.startswith("data:image/") for source in page.sources)
    assert {unsafe_name, "50.0%", "25.0% untrained", "75%", "100%"} <= set(page.text_nodes)
