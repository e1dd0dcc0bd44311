// What stands beside the chat: the flow's picture, and what the model saw.

import { get, path, request } from "./api.js";
import { fill, h } from "./dom.js";
import { STATES } from "./format.js";
import { memoryView } from "./memory.js";
import { picture } from "./picture.js";
import { empty, failure, loading } from "./widgets.js";

const MARKS_PAUSE = 300;
const flows = new Map();

async function flowNamed(name) {
  if (!flows.has(name)) {
    const route = path`flows/${name}`;
    const drawing = request(`${route}/picture`, { query: { legend: false } });
    flows.set(name, await Promise.all([get(route), drawing.then((response) => response.text())]));
  }
  return flows.get(name);
}

// `route` is the thread's, or null before its first message.
export function panel(name, route) {
  const flowPane = h(".pane.flow-pane", { role: "tabpanel", "aria-label": "Flow" });
  const memoryPane = h(".pane.memory-pane", {
    role: "tabpanel",
    "aria-label": "Model's view",
    tabindex: 0,
  });
  let [flow, drawn, marks, turn, timer, asked] = [null, null, {}, null, null, 0];

  async function refresh(wanted = turn) {
    const mine = ++asked;
    turn = wanted;
    try {
      if (!drawn) {
        const [described, source] = await flowNamed(name);
        flow = described;
        drawn ??= picture(flow, source);
      }
      const fresh = route ? (await get(`${route}/marks`, { turn })).tools : flow.opening;
      if (mine !== asked) return;
      if (!flowPane.contains(drawn.element)) fill(flowPane, drawn.element);
      drawn.show((marks = fresh));
      if (memoryPane.checkVisibility()) await showMemory();
    } catch (error) {
      if (mine === asked)
        fill(
          flowPane,
          failure("The flow can't be shown", error, () => refresh()),
        );
    }
  }

  async function showMemory() {
    const mine = asked;
    if (!route)
      return fill(
        memoryPane,
        empty(
          "eye",
          "Nothing sent yet",
          "After the first message, this shows what the model is given and what it costs.",
        ),
      );
    try {
      const [memory, [described]] = await Promise.all([
        get(`${route}/memory`, { turn }),
        flowNamed(name),
      ]);
      if (mine === asked) fill(memoryPane, memoryView(memory, described));
    } catch (error) {
      fill(memoryPane, failure("This can't be shown", error, showMemory));
    }
  }

  // A call lights its tool at once. What that locks or unlocks is for the server to say.
  function light(call) {
    if (turn !== null) return;
    if (!call.flow && Object.hasOwn(marks, call.tool)) {
      Object.assign(marks[call.tool], {
        state: STATES[call.status],
        reason: call.reason,
        next: false,
      });
      drawn.show(marks);
    }
    timer ??= setTimeout(() => ((timer = null), refresh()), MARKS_PAUSE);
  }

  fill(flowPane, loading());
  fill(memoryPane, loading());
  return { panes: [flowPane, memoryPane], refresh, showMemory, light };
}
