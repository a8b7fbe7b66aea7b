// Taps, drags and pinches on an element, by a mouse or by fingers.

const LONGEST_TAP = 4;

export function listenForGestures(element, { pan, zoom, tap }) {
  const pointers = new Map();
  let way = 0;
  const note = (event) => pointers.set(event.pointerId, { x: event.offsetX, y: event.offsetY });
  const grip = () => {
    const [a, b = a] = pointers.values();
    return { x: (a.x + b.x) / 2, y: (a.y + b.y) / 2, span: Math.hypot(a.x - b.x, a.y - b.y) };
  };
  element.onpointerdown = (event) => {
    element.setPointerCapture(event.pointerId);
    way = pointers.size ? Infinity : 0;
    note(event);
  };
  element.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = grip();
    note(event);
    const { x, y, span } = grip();
    way += Math.hypot(x - before.x, y - before.y);
    pan(x - before.x, y - before.y);
    if (span && before.span) zoom(span / before.span, x, y);
  };
  element.onpointerup = (event) => {
    if (pointers.delete(event.pointerId) && way < LONGEST_TAP) tap(event.offsetX, event.offsetY);
  };
  element.onpointercancel = (event) => pointers.delete(event.pointerId);
}
