"""Reads the HTML reports as the browser shows them."""

from tests.files import weights

W = weights((32, 32)) * 0.02
LAYERS = {f"layers.{i}.{part}.weight": W * (i + 1) for i in range(12) for part in ("up", "down")}


def table(page, title):
    return page.locator("section.table", has=page.get_by_role("heading", name=title, exact=True))


def column(section, heading):
    place = section.locator("th").all_text_contents().index(heading)
    return section.locator(f"td:nth-child({place + 1})").all_text_contents()


def first_cells(section):
    return section.locator("td:first-child").all_text_contents()


def figure(page, title):
    return page.locator("figure", has=page.get_by_role("img", name=title, exact=True))


def tips(cells):
    return cells.evaluate_all("cells => cells.map(cell => cell.title ?? cell.querySelector('title').textContent)")


def marked(page, look):
    """Gives the names on the map's cells of a look."""
    return {tip.split(": ")[0] for tip in tips(page.locator(f".stack i.{look}"))}
