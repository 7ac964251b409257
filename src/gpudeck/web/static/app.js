// Text from the cluster only ever goes into text nodes and attributes, never into markup.

const REFRESH_MS = 2000;
const COLOURS = 8;

const $ = (selector) => document.querySelector(selector);
const form = $("#filters");
const query = new URLSearchParams(location.search);
let shown = "";
let latest = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

const count = (number) => number.toLocaleString("en");
const percent = (part, whole) => `${Math.min(100, (100 * part) / (whole || 1))}%`;

// Rounded down, so that what is shown as free always fits.
function size(mib) {
  if (mib < 1024) return `${mib} MiB`;
  return `${count(Math.floor(mib / 102.4) / 10)} GiB`;
}

function slice(pod, usableMiB, namespaces) {
  const used = pod.usedMiB === null ? "unknown" : size(pod.usedMiB);
  const busy = pod.utilisationPercent === null ? "unknown" : `${pod.utilisationPercent}%`;
  const made = element("span", `pod colour-${namespaces.indexOf(pod.namespace) % COLOURS}`, pod.name);
  made.style.width = percent(pod.memoryMiB, usableMiB);
  made.style.setProperty("--used", percent(pod.usedMiB ?? 0, pod.memoryMiB));
  made.classList.toggle("over", pod.overShare);
  made.classList.toggle("other", !["", null, pod.namespace].includes(query.get("namespace")));
  made.title = [
    `${pod.namespace}/${pod.name}`,
    `Granted: ${pod.whole ? "the whole card" : size(pod.memoryMiB)}`,
    `Used: ${used}${pod.overShare ? ", over its share" : ""}`,
    `Busy: ${busy}`,
    ...(pod.whole ? [] : [`Held to it by: ${pod.protection ?? "unknown"}`]),
  ].join("\n");
  return made;
}

function cardRow(card, node, namespaces) {
  const usableMiB = card.memoryMiB - card.reservedMiB;
  const bar = element("div", "bar", ...card.pods.map((pod) => slice(pod, usableMiB, namespaces)));
  if (card.foreignMiB) {
    const foreign = bar.appendChild(element("span", "foreign"));
    foreign.style.width = percent(card.foreignMiB, usableMiB);
    foreign.title = `${size(card.foreignMiB)} held outside gpudeck`;
  }
  const isSick = Boolean(card.fault || node.closed);
  const index = element("span", "index", card.index);
  index.title = `${card.model}\n${card.uuid}`;
  return element(
    "li",
    isSick ? "card sick" : "card",
    index,
    bar,
    element("span", "free", isSick ? "closed" : card.freeMiB ? `${size(card.freeMiB)} free` : "full"),
    card.fault && element("span", "fault", `Out of service: ${card.fault}`),
  );
}

function nodePanel(node, namespaces) {
  const rows = node.cards.flatMap((card, position) => {
    const before = node.cards[position - 1];
    const isNewKind = before?.model !== card.model || before?.memoryMiB !== card.memoryMiB;
    const heading = element("li", "model", `${card.model} · ${size(card.memoryMiB)}`);
    return [isNewKind && heading, cardRow(card, node, namespaces)];
  });
  return element(
    "article",
    "node",
    element("h2", "", node.name),
    node.closed && element("p", "fault", `Takes no new pods: ${node.closed}`),
    element("ul", "", ...rows),
  );
}

function showTotals(totals) {
  const granted = Math.floor((100 * totals.grantedMiB) / (totals.memoryMiB || 1));
  const figures = [
    ["Nodes", count(totals.nodes)],
    ["Cards", count(totals.cards)],
    ["Memory granted", `${granted}%`],
    ["Free whole cards", count(totals.idleCards)],
    ["Largest free share", size(totals.largestFreeMiB)],
    ["Out of service", count(totals.sickCards), totals.sickCards && "bad"],
    ["Waiting pods", count(totals.waiting), totals.waiting && "late"],
  ];
  $("#totals").replaceChildren(
    ...figures.map(([name, value, mood]) =>
      element("div", mood, element("dt", "", name), element("dd", "", value)),
    ),
  );
}

function showWaiting(pods, total) {
  const name = (pod) => element("strong", "", `${pod.namespace}/${pod.name}`);
  $("#waiting").hidden = !total;
  $("#waiting ul").replaceChildren(
    ...pods.map((pod) => element("li", "", name(pod), element("span", "", pod.reason))),
  );
  const more = total > pods.length ? `And ${count(total - pods.length)} more. ` : "";
  $("#waiting p").textContent = `${more}gpudeck explain POD says what would help.`;
}

// Only when they change, since replacing them closes an open menu.
function offer(select, values) {
  const chosen = query.get(select.name) ?? "";
  const wanted = [...new Set([...values, chosen])].filter(Boolean);
  const [all, ...present] = select.options;
  if (wanted.join("\n") !== present.map((option) => option.value).join("\n")) {
    select.replaceChildren(all, ...wanted.map((value) => new Option(value, value)));
  }
  select.value = chosen;
}

function show(state) {
  offer(form.elements.model, state.models);
  offer(form.elements.namespace, state.namespaces);
  showTotals(state.totals);
  showWaiting(state.waiting, state.totals.waiting);
  const panels = state.nodes.map((node) => nodePanel(node, state.namespaces));
  const nothing = state.models.length ? "No card matches." : "No node has published any cards.";
  $("#nodes").replaceChildren(...(panels.length ? panels : [element("p", "quiet", nothing)]));
  $("#pages").hidden = state.pages === 1;
  $("#pages span").textContent = `Page ${state.page + 1} of ${state.pages}`;
  $("#previous").disabled = state.page === 0;
  $("#next").disabled = state.page === state.pages - 1;
  $("#previous").onclick = () => turnTo(state.page - 1);
  $("#next").onclick = () => turnTo(state.page + 1);
}

function complain(problem) {
  $("#problem").hidden = !problem;
  $("#problem").textContent = problem && `This may be out of date: ${problem}`;
}

async function refresh() {
  const turn = ++latest;
  try {
    const answer = await fetch(`state?${query}`);
    const text = await answer.text();
    if (turn !== latest) return;
    if (!answer.ok) return complain(text);
    const state = JSON.parse(text);
    complain(state.problem);
    if (query + text !== shown) show(state);
    shown = query + text;
  } catch {
    complain("gpudeck dashboard does not answer");
  }
}

function choose(name, value) {
  query.delete("page");
  if (value) query.set(name, value);
  else query.delete(name);
  history.replaceState(null, "", `?${query}`);
  return refresh();
}

async function turnTo(page) {
  await choose("page", page);
  scrollTo(0, 0);
}

form.elements.node.value = query.get("node") ?? "";
form.addEventListener("input", ({ target }) => choose(target.name, target.value));
form.addEventListener("submit", (event) => event.preventDefault());

(async function keepFresh() {
  if (!document.hidden || !shown) await refresh();
  setTimeout(keepFresh, REFRESH_MS);
})();
