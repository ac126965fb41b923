"""Writes tests/fixtures/documents: examples/handbook.md as real programs save it, and files that cannot be read.

It needs LibreOffice, Chromium, pdftoppm and qpdf, and `pip install markdown msoffcrypto-tool python-pptx reportlab`.
"""

import os
import re
import subprocess
import tempfile
from pathlib import Path

import markdown
from msoffcrypto.format.ooxml import OOXMLFile
from pptx import Presentation
from reportlab.lib.pagesizes import A4
from reportlab.pdfgen.canvas import Canvas

ROOT = Path(__file__).parent.parent
OUT = ROOT / "tests/fixtures/documents"
HANDBOOK = (ROOT / "examples/handbook.md").read_text()
# The second and the third page start with these headings.
PAGE_STARTS = ["Sickness", "Expenses"]
SCRIPTS = """<h1>Offices</h1>
<div style="columns: 2; font-family: 'DejaVu Serif'; text-align: justify">
<p>The first office has five floors and an efficient workflow. {filler}Its fire officer is Ms Griffin.</p>
<p style="break-before: column">The second office is on the coast. {filler}Its staff eat at noon.</p></div>
<table border="1" style="border-collapse: collapse" cellpadding="6"><tr><th>City</th><th>Desks</th><th>Opened</th></tr>
<tr><td>Lisbon</td><td>48</td><td>2019</td></tr><tr><td>Kraków</td><td>112</td><td>2021</td></tr>
<tr><td>Tromsø</td><td>9</td><td>2024</td></tr></table>
<p>Московский офис открыт с девяти часов.</p><p>Το γραφείο της Αθήνας έχει δώδεκα δωμάτια.</p>
<p>東京の事務所は駅の近くにあります。</p><p dir="rtl">המשרד בחיפה סגור בשבת</p>
""".format(filler="Visitors sign in at the desk and wear a badge during their stay. " * 6)


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def page(body: str) -> str:
    style = "<style>h2 { color: #123 }</style><script>const unseen = 'Script text';</script>"
    return f'<!DOCTYPE html>\n<html><head><meta charset="utf-8">{style}</head>\n<body>\n{body}\n</body></html>\n'


def save_with_libreoffice(source: Path, target: str, work: Path, *flags: str) -> None:
    profile = f"-env:UserInstallation={(work / 'profile').as_uri()}"
    run("soffice", profile, "--headless", *flags, "--convert-to", target, "--outdir", OUT, source)


def print_with_chromium(source: Path, target: Path, work: Path) -> None:
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--no-pdf-header-footer", f"--user-data-dir={work / 'chromium'}", f"--print-to-pdf={target}"]
    run("chromium", *flags, source.as_uri())


def write_slides() -> None:
    slides = Presentation()
    for heading, text in re.findall(r"^## (.*)\n\n([^#]*)", HANDBOOK, re.MULTILINE):
        slide = slides.slides.add_slide(slides.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = heading, " ".join(text.split())
    slides.save(OUT / "handbook.pptx")


def write_scans(work: Path) -> None:
    run("pdftoppm", "-mono", "-png", "-r", "110", "-singlefile", OUT / "handbook.pdf", work / "scan")
    invisible, visible = 3, 0
    # For each page: whether it is an image, and how its text is drawn, if it has any.
    files: dict[str, list[tuple[bool, int | None]]] = {
        "scanned": [(True, None)],
        "partly-scanned": [(False, visible), (True, None), (False, None), (False, visible)],
        "searchable-scan": [(True, invisible), (True, invisible)],
        "letterhead": [(True, visible)],
    }
    for name, pages in files.items():
        pdf = Canvas(str(OUT / f"{name}.pdf"), pagesize=A4, invariant=True)
        for number, (has_image, mode) in enumerate(pages, 1):
            if has_image:
                pdf.drawImage(str(work / "scan.png"), 0, 0, *A4)
            if mode is not None:
                text = pdf.beginText(72, 400)
                text.setTextRenderMode(mode)
                text.textLines(
                    f"The locker on floor {number} opens with the code {number}471.\nAsk the desk for a key."
                )
                pdf.drawText(text)
            pdf.showPage()
        pdf.save()


def main(work: Path) -> None:
    OUT.mkdir(exist_ok=True)
    body = markdown.markdown(HANDBOOK)
    for heading in PAGE_STARTS:
        body = body.replace(f"<h2>{heading}", f'<h2 style="page-break-before: always">{heading}')
    (OUT / "handbook.html").write_text(page(body))
    save_with_libreoffice(OUT / "handbook.html", "odt:writer8", work, "--infilter=HTML (StarWriter)")
    for target in ["pdf:writer_pdf_Export", "docx:MS Word 2007 XML", "rtf:Rich Text Format", "epub:EPUB"]:
        save_with_libreoffice(OUT / "handbook.odt", target, work)
    print_with_chromium(OUT / "handbook.html", OUT / "handbook-chromium.pdf", work)
    (work / "offices.html").write_text(page(SCRIPTS))
    print_with_chromium(work / "offices.html", OUT / "offices.pdf", work)
    (work / "offices.csv").write_text("City,Desks,Opened\nLisbon,48,2019-03-01\nOslo,112,2021-11-15\n")
    save_with_libreoffice(work / "offices.csv", "xlsx", work)
    write_slides()
    write_scans(work)
    run("qpdf", "--encrypt", "secret", "secret", "256", "--", OUT / "letterhead.pdf", OUT / "encrypted.pdf")
    # It opens without a password, and only forbids changes.
    run("qpdf", "--encrypt", "", "secret", "256", "--modify=none", "--", OUT / "handbook.pdf", OUT / "read-only.pdf")
    with (OUT / "handbook.docx").open("rb") as plain, (OUT / "encrypted.docx").open("wb") as encrypted:
        OOXMLFile(plain).encrypt("secret", encrypted)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
