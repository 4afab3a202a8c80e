// Remembers which runs are ticked, through all the pages and filters of the list in this tab.
const KEY = "ticked runs";

function remembered() {
  return new Set(JSON.parse(sessionStorage.getItem(KEY) ?? "[]"));
}

function remember(ticks) {
  sessionStorage.setItem(KEY, JSON.stringify([...ticks]));
  showTicks();
}

// Those of other pages get hidden boxes, so that the form sends them too.
export function showTicks() {
  const form = document.querySelector("#ticks");
  if (!form) return;
  const elsewhere = remembered();
  const count = elsewhere.size;
  for (const box of form.querySelectorAll("td input[name=run]")) {
    box.checked = elsewhere.delete(box.value);
  }
  const box = { type: "checkbox", name: "run", checked: true, hidden: true };
  const boxes = [...elsewhere].map((value) =>
    Object.assign(document.createElement("input"), box, { value }),
  );
  const others = elsewhere.size ? `, ${elsewhere.size} on other pages` : "";
  form.querySelector("#ticked").replaceChildren(count ? `${count} ticked${others}` : "", ...boxes);
  form.querySelector("#untick").hidden = !count;
}

// A ticked run that is not on this page may be on another, or may have been deleted.
export async function untickDeleted() {
  const elsewhere = [...document.querySelectorAll("#ticked input")];
  if (!elsewhere.length) return;
  const query = new URLSearchParams(elsewhere.map((box) => ["run", box.value]));
  const response = await fetch(`/deleted?${query}`);
  const deleted = response.ok ? await response.json() : [];
  remember([...remembered()].filter((run) => !deleted.includes(run)));
}

export function keepTicks() {
  document.addEventListener("change", ({ target }) => {
    if (!target.matches("#ticks input[name=run]")) return;
    const ticks = remembered();
    ticks[target.checked ? "add" : "delete"](target.value);
    remember(ticks);
  });
  document.addEventListener("click", ({ target }) => target.id === "untick" && remember([]));
  addEventListener("pageshow", showTicks); // Back restores the boxes as they were then
  showTicks();
  untickDeleted().catch(() => {}); // the next update says so if the coordinator is away
}
