const graphs = [...document.querySelectorAll(".flames")].map((graph) => ({
  graph,
  frames: [...graph.children].map((element) => ({
    element,
    start: Number(element.dataset.start),
    size: Number(element.dataset.size),
  })),
}));

function zoom(frames, focus) {
  for (const { element, start, size } of frames) {
    const left = Math.max(start - focus.start, 0);
    const right = Math.min(start + size - focus.start, focus.size);
    element.hidden = right <= left;
    element.style.left = `${(100 * left) / focus.size}%`;
    element.style.width = `${(100 * (right - left)) / focus.size}%`;
  }
}

for (const { frames } of graphs) {
  for (const frame of frames) frame.element.addEventListener("click", () => zoom(frames, frame));
}

document.getElementById("measure").addEventListener("change", (event) => {
  graphs.forEach(({ graph }, index) => (graph.hidden = index !== event.target.selectedIndex));
});

document.getElementById("search").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase();
  for (const { element } of graphs.flatMap(({ frames }) => frames)) {
    element.classList.toggle("found", wanted !== "" && element.title.toLowerCase().includes(wanted));
  }
});
