"""The Markdown summaries, through a CommonMark parser. scripts/test-page runs this."""

from driver import isograd
from markdown_it import MarkdownIt
from saved import MARKUP, report, save, set_outcome


def markdown_texts(text):
    """Fails on anything that the text became besides text."""
    texts = []
    for block in MarkdownIt().enable(["table", "strikethrough"]).parse(text):
        assert block.type != "html_block" or block.content.startswith(("<details>", "</details>"))
        assert {token.type for token in block.children or []} <= {"text", "strong_open", "strong_close"}
        texts.append("".join(token.content for token in block.children or [block]))
    return texts


def test_markup_stays_text(tmp_path):
    content = report(30, suite=MARKUP)
    case = content["cases"][29]
    set_outcome(case, "fail")
    case["id"] = case["findings"][0]["message"] = MARKUP
    case["reproduce"] = case["findings"][0]["details"] = f"```\n{MARKUP}"
    before, after = save(tmp_path / "a", report(30)), save(tmp_path / "b", content)
    for arguments in (["report", after], ["compare", before, after]):
        texts = markdown_texts(isograd(*arguments, "--format", "markdown").stdout)
        assert texts[1].startswith("Failed: ")
        assert texts.count(MARKUP) >= 2
        assert f"```\n{MARKUP}\n" in texts
