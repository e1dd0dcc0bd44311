// The frame of a conversation: a bar on top, the chat, and tabs for the panel beside it.

import { h } from "./dom.js";

const TABS = { chat: "Chat", flow: "Flow", memory: "Model's view" };
let lastTab = "chat";

export function workspace({ bar, chat, side, tools }) {
  const tabs = Object.entries(TABS).map(([name, label]) =>
    h("button.tab", { role: "tab", "data-tab": name, onclick: () => select(name) }, label),
  );
  const list = h(".tabs", { role: "tablist", onkeydown }, tabs);
  const body = h(".workspace", h(".tab-bar", list, tools), h(".pane.chat-pane", chat), side.panes);

  function select(name) {
    body.dataset.tab = lastTab = name;
    // Where the chat has a column of its own it has no tab, and the flow is what shows beside it.
    const current = name === "chat" && !tabs[0].checkVisibility() ? "flow" : name;
    for (const tab of tabs) {
      tab.setAttribute("aria-selected", tab.dataset.tab === current);
      tab.tabIndex = tab.dataset.tab === current ? 0 : -1;
    }
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step) return;
    const shown = tabs.filter((tab) => tab.checkVisibility());
    const next = shown.at((shown.indexOf(event.target) + step) % shown.length);
    next.click();
    next.focus();
  }

  tabs[2].addEventListener("click", side.showMemory);
  new ResizeObserver(() => body.isConnected && select(lastTab)).observe(list);
  select(lastTab);
  return [bar, body];
}
