// Pan and zoom for an SVG, by mouse, touch and keyboard.

const [SMALLEST, LARGEST, LARGEST_FIT] = [0.1, 4, 1.3];
const [KEY_STEP, DRAG_START] = [60, 4];

export function viewport(frame, image) {
  const { width, height } = image.viewBox.baseVal;
  const pointers = new Map();
  // The point of the picture that is in the middle of the frame, and pixels for each unit.
  let [x, y, scale] = [0, 0, 1];
  let [fitted, dragged] = [true, 0];

  function draw() {
    const [across, down] = [frame.clientWidth / scale, frame.clientHeight / scale];
    [x, y] = [Math.min(Math.max(x, 0), width), Math.min(Math.max(y, 0), height)];
    image.setAttribute("viewBox", `${x - across / 2} ${y - down / 2} ${across} ${down}`);
  }

  function fit() {
    if (!frame.clientWidth || !frame.clientHeight) return;
    scale = Math.min(frame.clientWidth / width, frame.clientHeight / height, LARGEST_FIT);
    [x, y, fitted] = [width / 2, height / 2, true];
    draw();
  }

  function pan(right, down) {
    [x, y, fitted] = [x + right / scale, y + down / scale, false];
    draw();
  }

  function offset({ clientX, clientY }) {
    const box = frame.getBoundingClientRect();
    return [clientX - box.left - box.width / 2, clientY - box.top - box.height / 2];
  }

  function zoom(factor, [right, down] = [0, 0]) {
    const before = scale;
    scale = Math.min(Math.max(scale * factor, SMALLEST), LARGEST);
    pan(right * (scale / before - 1), down * (scale / before - 1));
  }

  function reveal(part) {
    const [inner, outer] = [part.getBoundingClientRect(), frame.getBoundingClientRect()];
    const outside =
      inner.left < outer.left ||
      inner.right > outer.right ||
      inner.top < outer.top ||
      inner.bottom > outer.bottom;
    if (outside)
      pan(
        ...offset({ clientX: inner.left + inner.width / 2, clientY: inner.top + inner.height / 2 }),
      );
  }

  function move(event) {
    const last = pointers.get(event.pointerId);
    if (!last || !event.buttons) return;
    const [right, down] = [last.clientX - event.clientX, last.clientY - event.clientY];
    const other = [...pointers.values()].find((pointer) => pointer !== last);
    const apart = (from) =>
      Math.hypot(from.clientX - other.clientX, from.clientY - other.clientY) || 1;
    pointers.set(event.pointerId, event);
    dragged += Math.hypot(right, down);
    if (dragged < DRAG_START) return;
    // Once captured, the pointer's release is no click on the tool under it.
    frame.setPointerCapture(event.pointerId);
    if (other) zoom(apart(event) / apart(last), offset(other));
    else pan(right, down);
  }

  const keys = {
    ArrowLeft: () => pan(-KEY_STEP, 0),
    ArrowRight: () => pan(KEY_STEP, 0),
    ArrowUp: () => pan(0, -KEY_STEP),
    ArrowDown: () => pan(0, KEY_STEP),
    "+": () => zoom(1.25),
    "=": () => zoom(1.25),
    "-": () => zoom(0.8),
    0: fit,
  };
  frame.onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  frame.onwheel = (event) => {
    event.preventDefault();
    zoom(Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.0015)), offset(event));
  };
  frame.onpointerdown = (event) => {
    if (event.isPrimary) pointers.clear();
    pointers.set(event.pointerId, event);
    dragged = 0;
  };
  frame.onpointermove = move;
  frame.onpointerup = frame.onpointercancel = (event) => pointers.delete(event.pointerId);
  image.removeAttribute("width");
  image.removeAttribute("height");
  new ResizeObserver(() => (fitted ? fit() : draw())).observe(frame);
  return { fit, zoom, reveal, hold: () => (fitted = false) };
}
