const frames = [...document.querySelectorAll("#flames div")].map((element) => ({
  element,
  start: Number(element.dataset.start),
  size: Number(element.dataset.size),
}));

function zoom(focus) {
  for (const { element, start, size } of frames) {
    const left = Math.max(start - focus.start, 0);
    const right = Math.min(start + size - focus.start, focus.size);
    element.hidden = right <= left;
    element.style.left = `${(100 * left) / focus.size}%`;
    element.style.width = `${(100 * (right - left)) / focus.size}%`;
  }
}

for (const frame of frames) frame.element.addEventListener("click", () => zoom(frame));

document.getElementById("search").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const { element } of frames) {
    const found = wanted !== "" && element.textContent.toLowerCase().includes(wanted);
    element.classList.toggle("found", found);
  }
});
