"""The page's choice of a model, in headless Chromium."""

from support.adapters import random_adapter
from support.browser import ENTER, chromium
from support.mesh import serve, wait_for

RECORD = """
    const send = window.fetch;
    window.asked = [];
    window.fetch = (url, options) => {
        if (url.endsWith("completions")) asked.push(JSON.parse(options.body).model ?? null);
        return send(url, options);
    };
"""


def test_the_chosen_adapter_is_asked_also_after_a_reload(tiny_text, tmp_path):
    flags = (
        f"-pp 1 --max-model-len 256 --served-model-name base --lora-modules <b>={random_adapter(tmp_path, tiny_text)}"
    )
    with serve(tiny_text, flags) as api, chromium() as page:

        def ask():
            page.run(RECORD)
            page.click("#question")
            page.type("the fox")
            page.press(ENTER)
            asked = wait_for(lambda: page.run("return asked"), "the question to be sent")
            page.wait("#send:not([hidden])")
            page.click("#new-chat")
            return asked

        page.emulate(1280, 800)
        page.open(api.url)
        page.wait("#adapter:not([hidden])")
        assert page.each("#adapter option") == ["base", "<b>"] and ask() == [None]
        page.click("#adapter option:last-child")
        page.screenshot(tmp_path / "wide.png")
        page.emulate(375, 667)
        page.open(api.url)
        wait_for(lambda: page.each("#adapter option:checked") == ["<b>"], "the choice to be restored")
        assert ask() == ["<b>"]
        page.screenshot(tmp_path / "narrow.png")
        assert [entry for entry in page.console() if entry["source"] != "network"] == []
