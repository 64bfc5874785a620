// Tabs, addresses, search, keys and the theme. An address is #view or #view/item, and then ?search=words.

const views = [
  { name: "overview", title: "Overview", element: overview },
  graphView(data.before, "Graph before", "As imported, before any pass. Strides count elements."),
  graphView(
    data.after,
    "Graph after",
    "The launches in order, and the views between them. Strides count elements.",
  ),
  nodesView(),
  copiesView(),
  memoryView(),
  kernelsView(),
];
const lists = views.filter((view) => view.items);
const [searchField, themeButton, main] = ["search", "theme", "main"].map((id) => document.getElementById(id));
let active;
// A search that began on the overview goes on choosing its view, until you choose one.
let searchChoosesView = false;

function updateTabs() {
  for (const view of views) {
    view.tab.setAttribute("aria-current", view === active ? "page" : "false");
    if (view.items) view.count.textContent = query.terms.length ? number(view.matching().length) : "";
  }
}

function open(view, id) {
  if (view !== active) main.replaceChildren((view.root ??= view.element()));
  active = view;
  if (view.items) view.show(id);
  else rememberAddress();
  updateTabs();
}

function rememberAddress() {
  const item = active.current ? `/${active.current.id}` : "";
  const words = query.text && `?${new URLSearchParams({ search: query.text })}`;
  try {
    history.replaceState({ ...active.settings }, "", `#${active.name}${item}${words}`);
  } catch {
    // Browsers limit how often the address may change, which a held key can exceed.
  }
}

function followAddress() {
  const [, name, id, words] = location.hash.match(/^#?(\w*)(?:\/(\d+))?[^?]*(?:\?(.*))?$/);
  const view = views.find((each) => each.name === name) ?? views[0];
  // Only a place that was visited has a state. A link to a new one keeps the search.
  if (history.state || words) search(new URLSearchParams(words).get("search") ?? "");
  if (view.items) Object.assign(view.settings, history.state);
  searchChoosesView = false;
  open(view, id && Number(id));
  if (document.activeElement !== searchField) active.list?.focus();
}

function search(text) {
  if (searchField.value !== text) searchField.value = text;
  if (query.text !== text) query = new Query(text);
}

function bestView() {
  const candidates = [views.find((view) => view.name === "nodes"), ...lists];
  return (
    candidates.find((view) => view.named(view.matching())) ??
    candidates.find((view) => view.matching().length) ??
    candidates[0]
  );
}

function searchFor(text) {
  search(text);
  if (!active.items && query.terms.length) {
    history.pushState(null, "");
    searchChoosesView = true;
  }
  open(searchChoosesView && query.terms.length ? bestView() : active);
}

searchField.addEventListener("input", () => searchFor(searchField.value));
searchField.addEventListener("blur", () => (searchChoosesView = false));

// From the details or a menu it only returns to the list, where a second one ends the search.
function escape(from) {
  if (from === searchField || from === active.list || !active.list) searchFor("");
  if (active.list) active.list.focus({ preventScroll: true });
  else from.blur();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  const leavesSearch = event.target === searchField && ["Enter", "ArrowDown"].includes(event.key);
  if (leavesSearch || event.key === "Escape") {
    // A browser would empty a search field by itself, and tell nobody once the focus has moved.
    event.preventDefault();
    return leavesSearch ? active.list?.focus({ preventScroll: true }) : escape(event.target);
  }
  if (event.target.matches("input, select")) return;
  if (event.key === "/") {
    event.preventDefault();
    searchField.focus();
    searchField.select();
  } else if (/^[1-9]$/.test(event.key) && views[event.key - 1]) {
    location.hash = views[event.key - 1].name;
  }
});

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  themeButton.textContent = dark ? "Light" : "Dark";
}
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
themeButton.addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
setTheme(prefersDark.matches);

document.title = `${data.model} · Stridewise`;
document.getElementById("model").textContent = data.model;
document.getElementById("target").textContent = [data.target, data.settings.precision]
  .filter(Boolean)
  .join(" · ");
for (const view of views) {
  view.tab = h("a", { href: `#${view.name}` }, view.title, view.items && (view.count = h("span.count")));
  document.getElementById("tabs").append(view.tab);
}
addEventListener("hashchange", followAddress);
followAddress();
