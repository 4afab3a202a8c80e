// Shows the values that are under the pointer on a chart.

function reading(line, percent) {
  const distances = [...line.points].map((point) => Math.abs(point.x - percent));
  const nearest = distances.indexOf(Math.min(...distances));
  const [step, value] = line.dataset.readings.split(" ")[nearest].split(":");
  const swatch = document.createElement("span");
  swatch.className = `swatch ${line.classList[1]}`;
  const row = document.createElement("p");
  const name = line.dataset.name && `${line.dataset.name}: `;
  row.append(swatch, `${name}${value} at step ${Number(step).toLocaleString("en")}`);
  return row;
}

export function showReadings() {
  const box = Object.assign(document.createElement("div"), { className: "reading", hidden: true });
  document.body.append(box);
  document.addEventListener("scroll", () => (box.hidden = true));
  document.addEventListener("pointermove", ({ target, clientX, clientY }) => {
    const plot = target.closest?.(".plot");
    box.hidden = !plot;
    if (!plot) return;
    const { left, width } = plot.getBoundingClientRect();
    const percent = (100 * (clientX - left)) / width;
    box.replaceChildren(...[...plot.querySelectorAll(".line")].map((it) => reading(it, percent)));
    box.style.left = `${Math.min(clientX + 14, innerWidth - box.offsetWidth - 20)}px`;
    box.style.top = `${clientY + 14}px`;
  });
}
