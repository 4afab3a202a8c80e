// Keeps a page current, and sends the form without losing what was entered or chosen.
import { showReadings } from "./readings.js";
import { keepTicks, showTicks, untickDeleted } from "./ticks.js";

const main = document.querySelector("main");
const viewer = document.querySelector("#viewer");
const offline = document.querySelector("#offline");

// Makes `old` like `fresh` in place, so that focus, scrolling and what was typed all survive.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  if (old.nodeName === "SELECT") return; // new options could shift under the choice
  const wanted = [...fresh.childNodes];
  const spare = new Map([...old.childNodes].map((child) => [identity(child), []]));
  for (const child of old.childNodes) spare.get(identity(child)).push(child);
  const matches = wanted.map((child) => spare.get(identity(child))?.shift());
  for (const child of [...spare.values()].flat()) child.remove();
  wanted.forEach((child, index) => {
    const node = matches[index] ?? child;
    if (node !== child) morph(node, child);
    if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
  });
}

// Text goes with the element before it, so that rows which come and go move no others.
function identity(node) {
  const id = (node.nodeType === Node.ELEMENT_NODE ? node : node.previousSibling)?.id ?? "";
  return `${node.nodeName}#${id}`;
}

function inLocalTime(root) {
  for (const time of root.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toTimeString().slice(0, 8);
  }
  return root;
}

async function pageOf(response) {
  return inLocalTime(new DOMParser().parseFromString(await response.text(), "text/html"));
}

// Another tab may sign in as someone else, so even a page that is not live keeps its top current.
async function stayCurrent() {
  let cost = 0;
  while (true) {
    // A costly page is asked for less often, since the coordinator has other work.
    await new Promise((wake) => setTimeout(wake, Math.min(Math.max(1000, 5 * cost), 30_000)));
    if (document.hidden) continue;
    const started = performance.now();
    try {
      const isLive = main.hasAttribute("data-live");
      const signal = AbortSignal.timeout(60_000);
      const response = await fetch(isLive ? location.href : "/frame", { signal });
      if (isLive && response.status === 401) return location.reload();
      if (response.status >= 500) throw new Error(response.statusText);
      const page = await pageOf(response);
      morph(viewer, page.querySelector("#viewer") ?? viewer.cloneNode());
      if (isLive) morph(main, page.querySelector("main"));
      showTicks();
      await untickDeleted();
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
    cost = performance.now() - started;
  }
}

async function send(form, button) {
  const label = button.textContent;
  [button.disabled, button.textContent] = [true, "Sending…"];
  try {
    const response = await fetch(location.href, { method: "POST", body: new FormData(form) });
    if (response.redirected) return location.assign(response.url);
    const answer = (await pageOf(response)).querySelector("main");
    if (response.status === 401) return complain("Sign in again in another tab, then try again.");
    if (!answer.querySelector("#new")) return complain(answer.querySelector("h2").textContent);
    morph(main, answer);
    form.querySelector("[aria-invalid=true]")?.focus();
  } catch {
    complain("The coordinator did not answer. Trying again will not start a second run.");
  } finally {
    [button.disabled, button.textContent] = [false, label];
  }
}

function complain(textContent) {
  const line = Object.assign(document.createElement("p"), { className: "error", textContent });
  document.querySelector("#complaints").replaceChildren(line);
}

// The second half of a double click could land on the next page, where Resume has become Pause.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("form[method=post] button")) event.preventDefault();
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  if (event.target.id === "new") {
    event.preventDefault();
    send(event.target, event.target.querySelector("button"));
  }
});

// The coordinator knows a repeated form by its nonce and its fields, but not by its file or secrets.
document.querySelector("#new")?.addEventListener("change", ({ target }) => {
  if (["file", "password"].includes(target.type)) target.form.elements.nonce.value += Date.now();
});

inLocalTime(main);
showReadings();
keepTicks();
if (viewer) stayCurrent();
