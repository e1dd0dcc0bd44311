// The list of threads, with search.

import { get } from "./api.js";
import { h, keyed } from "./dom.js";
import { THREAD_STATES, ago, counted } from "./format.js";
import { icon } from "./icons.js";
import { current, links } from "./routes.js";
import { button, loading, notice } from "./widgets.js";

const [PAGE, TYPING_PAUSE] = [30, 200];

export function threadList(flows) {
  const search = h("input", {
    id: "search",
    type: "search",
    placeholder: "Search threads",
    "aria-label": "Search threads",
  });
  const options = flows.map(({ name }) => h("option", { value: name }, name));
  const filter = h(
    "select",
    { "aria-label": "Threads of", hidden: flows.length < 2 },
    h("option", { value: "" }, "All flows"),
    options,
  );
  const list = h("nav.threads", { "aria-label": "Threads" }, loading());
  let [threads, next, error, asked, timer] = [[], null, null, 0, null];

  // Reads one page, and gives it to `take` unless a later request has been made.
  async function read(after, take) {
    const mine = ++asked;
    const query = { q: search.value.trim(), flow: filter.value, limit: PAGE, after };
    const page = await get("threads", query).catch((failure) => ({ failure }));
    if (mine !== asked) return;
    error = page.failure;
    if (!error) take(page);
    render();
  }

  const restart = () => read(null, (page) => ({ threads, next } = page));
  const more = () =>
    read(next, (page) => ([threads, next] = [[...threads, ...page.threads], page.next]));

  // Only the first page is read again. The pages that someone has opened below it stay.
  function refresh({ without } = {}) {
    threads = threads.filter(({ id }) => id !== without);
    return read(null, (page) => {
      const joint = threads.findIndex(({ id }) => id === page.threads.at(-1)?.id);
      const below = page.next && joint >= 0 ? threads.slice(joint + 1) : [];
      [threads, next] = [[...page.threads, ...below], below.length ? next : page.next];
    });
  }

  function render() {
    const { page, name } = current();
    const none = search.value.trim() ? "No thread matches." : "No threads yet.";
    keyed(list, [
      error && ["error", error.message, (text) => notice("failed", "alert", text)],
      !error && threads.length === 0 && ["none", none, (text) => h("p.muted.none", text)],
      ...threads.map((thread) => [`thread ${thread.id}`, [thread, ago(thread.updated)], row]),
      next && ["more", 0, () => button("Load more", more, { kind: "quiet" })],
    ]);
    for (const link of list.querySelectorAll("a")) {
      link.setAttribute("aria-current", page === "threads" && link.dataset.id === name && "page");
    }
  }

  search.oninput = () => {
    clearTimeout(timer);
    threads = [];
    timer = setTimeout(restart, TYPING_PAUSE);
  };
  filter.onchange = restart;
  return {
    elements: [h("label.search", icon("search"), search, h("kbd", "/")), filter, list],
    refresh,
  };
}

function row([{ id, title, flow, turns, status }, when], previous) {
  const link = h(
    "a.thread",
    { href: links.thread(id), "data-id": id },
    h("span.title", title || id),
    h("span.when", when),
    h("span.about", `${flow} · ${counted(turns, "turn")}`),
    status !== "done" && h("span.status", { "data-state": THREAD_STATES[status] }, status),
  );
  if (previous === document.activeElement) queueMicrotask(() => link.focus());
  return link;
}
