// The server's SVG of a flow, with a thread's marks laid over it.

import { fill, h, svg } from "./dom.js";
import { STATE_ICONS } from "./format.js";
import { PATHS } from "./icons.js";
import { inspector } from "./inspector.js";
import { viewport } from "./viewport.js";
import { iconButton, pill } from "./widgets.js";

// The picture's ids follow the order of the tools: t2_0 is the first tool of the third's sub-flow.
function* toolsOf(flow, prefix = "t", trail = []) {
  for (const [place, tool] of flow.tools.entries()) {
    const id = prefix + place;
    yield { id, tool, trail: [...trail, tool.name] };
    if (tool.flow) yield* toolsOf(tool.flow, `${id}_`, [...trail, tool.name]);
  }
}

export function picture(flow, source) {
  const image = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  const frame = h(
    ".frame",
    { tabindex: 0, role: "group", "aria-label": "The flow. Arrow keys pan; plus and minus zoom." },
    image,
  );
  const view = viewport(frame, image);
  const sheet = h("aside.inspector", { hidden: true, "aria-label": "Tool" });
  const tools = [...toolsOf(flow)].map((entry) => ({
    ...entry,
    node: image.getElementById(entry.id),
  }));
  let [marks, chosen, shown] = [{}, null, ""];
  const markOf = ({ trail }) => trail.reduce((mark, name) => mark?.tools?.[name], { tools: marks });

  function choose(entry) {
    const before = chosen;
    chosen = entry;
    if (entry) view.hold();
    sheet.hidden = !entry;
    paint();
    // The sheet takes part of the frame, which is measured again before the next paint but one.
    if (entry) requestAnimationFrame(() => requestAnimationFrame(() => view.reveal(entry.node)));
    else before?.node.focus();
  }

  function paint() {
    for (const entry of tools) paintTool(entry, markOf(entry), entry === chosen);
    const wanted = JSON.stringify(chosen && [chosen.id, markOf(chosen)]);
    if (chosen && wanted !== shown)
      fill(
        sheet,
        inspector(chosen.tool, markOf(chosen), () => choose(null)),
      );
    shown = wanted;
  }

  for (const entry of tools) {
    const { node } = entry;
    node.setAttribute("tabindex", 0);
    node.setAttribute("role", "button");
    node.append(badge(node, 0), badge(node, 1));
    node.onclick = () => choose(entry);
    node.addEventListener("keyup", (event) => event.key === "Tab" && view.reveal(node));
    node.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      choose(entry);
    };
  }
  const widen = ({ currentTarget: toggle }) => (toggle.ariaPressed = toggle.ariaPressed !== "true");
  const controls = h(
    ".zoom",
    iconButton("plus", "Zoom in", () => view.zoom(1.25)),
    iconButton("minus", "Zoom out", () => view.zoom(0.8)),
    iconButton("fit", "Fit the flow", view.fit),
    iconButton("widen", "Use the chat's room too", widen, { "aria-pressed": "false" }),
  );
  const onkeydown = (event) => event.key === "Escape" && choose(null);
  return {
    element: h(".picture", { onkeydown }, h(".canvas", frame, controls), sheet, legend(image)),
    show(tools) {
      marks = tools;
      paint();
    },
  };
}

const words = (node) =>
  [...node.querySelectorAll("text")].map((text) => text.textContent).join(" ");

function paintTool({ node }, mark, chosen) {
  const open = ["running", "waiting"].includes(mark?.state);
  const standing = mark?.next ? "next" : mark?.locked ? "locked" : "";
  const state = mark?.state ?? standing;
  node.dataset.state = state;
  node.setAttribute("aria-pressed", chosen);
  node.setAttribute(
    "aria-label",
    [words(node), mark?.state, !open && standing].filter(Boolean).join(", "),
  );
  const signs = [state, !open && standing !== state ? standing : ""];
  for (const [row, badge] of node.querySelectorAll(".badge").entries()) {
    badge.dataset.state = signs[row];
    badge.lastChild.setAttribute("d", PATHS[STATE_ICONS[signs[row]]] ?? "");
  }
}

// A hidden element has no measured box, so the corner comes from the outline's own points.
function badge(node, row) {
  const points = node
    .querySelector("path")
    .getAttribute("d")
    .match(/-?[\d.]+/g)
    .map(Number);
  const right = Math.max(...points.filter((_, place) => place % 2 === 0));
  const heights = points.filter((_, place) => place % 2 === 1);
  const y = row === 0 ? Math.min(...heights) - 4 : Math.max(...heights) - 9;
  const place = { class: "badge", transform: `translate(${right - 8} ${y}) scale(0.78)` };
  return svg("g", place, svg("circle", { cx: 8, cy: 8, r: 11 }), svg("path", {}));
}

const ARROWS = {
  force: "next",
  branch: "on a condition",
  each: "for each item",
  fallback: "on failure",
  before: "before",
  owes: "before the end",
  context: "from the caller",
  undo: "undo",
  subflow: "sub-flow",
  handover: "handover",
};

function legend(image) {
  const used = Object.entries(ARROWS).filter(([kind]) => image.querySelector(`.edge.${kind}`));
  return h(
    "footer.legend",
    used.map(([kind, meaning]) => h(`span.sign.${kind}`, meaning)),
    image.querySelector("text.fill-bind") && h("span.bound", h("code", "a ← b"), " bound"),
    h(
      "span.states",
      ["ran", "waiting", "refused", "locked"].map((state) => pill(state, state)),
    ),
  );
}
