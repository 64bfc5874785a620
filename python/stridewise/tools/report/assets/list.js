// A list beside the details of its selected item. Only the rows in sight exist, so any length is quick.

const ROW_HEIGHT = 28;
const SPARE_ROWS = 10;

// The rest of a column that shows a figure, and sorts by it.
const figureColumn = (width, measure, spell = number) => ({
  width: `0 0 ${width}px`,
  number: true,
  cell: (item) => spell(measure(item)),
  measure,
});

/*
 * name, title, about   the view's address, tab and introduction
 * items                each with its position as `id`
 * columns              {title, width, cell(item), number, from, measure(item)}; one is shown in a list `from`
 *                      so many pixels wide, and one with a measure can sort the rows, largest first
 * words(item)          the text that a search looks in
 * names(item)          the searches that mean just this item
 * details(item)        the elements of the side panel
 * choices              optional: label → which items to show
 * unsorted             what to call the items' own order; without it, the first measure sorts them
 * arranged, selected   optional hooks; `top` is an element to show above the list
 */
class ListView {
  constructor(options) {
    Object.assign(this, { choices: { All: () => true }, empty: "There are none." }, options);
    const measured = this.columns.filter((column) => column.measure);
    this.orders = {
      ...(this.unsorted && { [this.unsorted]: null }),
      ...Object.fromEntries(measured.map((column) => [column.title, column.measure])),
    };
    this.settings = { choice: Object.keys(this.choices)[0], order: Object.keys(this.orders)[0] };
  }

  matching() {
    return this.items.filter((item) => this.choices[this.settings.choice](item) && this.found(item));
  }

  found(item) {
    return (
      !query.terms.length || query.isIn((item.words ??= plainForm(this.words(item).flat(Infinity).join(" "))))
    );
  }

  // The one of these items that the search names exactly.
  named(items) {
    return items.find((item) => query.isOneOf(this.names(item)));
  }

  element() {
    this.menus = {};
    const menu = (label, key, options) =>
      Object.keys(options).length > 1 &&
      h(
        "label",
        label,
        (this.menus[key] = h(
          "select",
          { onchange: ({ target }) => this.set(key, target.value) },
          Object.keys(options).map((text) => h("option", text)),
        )),
      );
    this.rows = h("div.rows");
    this.head = h("div.row.head", { "aria-hidden": true });
    this.list = h(
      "div.list",
      {
        role: "listbox",
        tabindex: 0,
        "aria-label": this.title,
        onscroll: () => this.paint(),
        onkeydown: (event) => this.press(event),
      },
      this.head,
      this.rows,
    );
    this.panel = h("aside", { tabindex: -1, "aria-label": "Details" });
    new ResizeObserver(() => this.paint()).observe(this.list);
    const toolbar = h(
      "div.toolbar",
      h("p", this.about),
      menu("Show", "choice", this.choices),
      menu("Sort by", "order", this.orders),
    );
    return h(`div.split.${this.name}`, h("div.master", toolbar, this.top, this.list), this.panel);
  }

  cells(content) {
    const fits = ({ title, from = 0 }) => from <= this.width || title === this.settings.order;
    return this.columns.filter(fits).map((column) => {
      const cell = h(column.number ? "span.cell.number" : "span.cell", content(column));
      cell.style.flex = column.width;
      return cell;
    });
  }

  heading({ title, measure }) {
    const sorts = title === this.settings.order;
    const onclick = () => this.set("order", sorts ? (this.unsorted ?? title) : title);
    return measure ? h(`span.sorter${sorts ? ".sorts" : ""}`, { onclick }, title) : title;
  }

  set(key, value) {
    this.settings[key] = value;
    // Whoever sorts wants to see what comes first.
    if (key === "order") this.current = undefined;
    this.show();
    updateTabs();
  }

  // Shows the item with this id, whatever has to be revealed for that.
  show(id) {
    const { settings, choices } = this,
      wanted = this.items[id];
    if (wanted && !this.found(wanted)) search("");
    if (wanted && !choices[settings.choice](wanted)) {
      settings.choice = Object.keys(choices).find((label) => choices[label](wanted));
    }
    for (const [key, menu] of Object.entries(this.menus)) menu.value = settings[key];
    this.shown = this.matching();
    const measure = this.orders[settings.order];
    if (measure) this.shown.sort((a, b) => measure(b) - measure(a));
    this.arranged?.(this);
    this.rows.style.height = `${this.shown.length * ROW_HEIGHT}px`;
    const isNewSearch = query.terms.length > 0 && query !== this.query;
    this.query = query;
    const preferred = isNewSearch ? this.named(this.shown) : this.shown.find((item) => item === this.current);
    this.select(wanted ?? preferred ?? this.shown[0], true);
  }

  select(item, centred = false) {
    this.current = item;
    rememberAddress();
    const top = this.shown.indexOf(item) * ROW_HEIGHT,
      room = this.list.clientHeight - 2 * ROW_HEIGHT;
    const nearest = Math.min(Math.max(this.list.scrollTop, top - room), top);
    if (nearest !== this.list.scrollTop) this.list.scrollTop = centred ? top - room / 2 : nearest;
    this.paint();
    this.panel.replaceChildren(h("div", item && this.details(item)));
    this.panel.scrollTop = 0;
    this.selected?.(this);
  }

  nothing() {
    if (!this.items.length) return this.empty;
    const hidden = this.items.find((item) => this.found(item));
    const others = lists.filter((view) => view !== this && view.matching().length);
    return [
      "Nothing here matches. ",
      hidden && query.terms.length > 0 && link(this.name, hidden.id, "Show what the filter hides. "),
      query.terms.length > 0 &&
        others.length > 0 && [
          "Try ",
          others.map((view, n) => [n > 0 && ", ", h("a", { href: `#${view.name}` }, view.title)]),
          ".",
        ],
    ];
  }

  paint() {
    this.width = this.list.offsetWidth;
    this.head.replaceChildren(...this.cells((column) => this.heading(column)));
    const first = Math.max(Math.floor(this.list.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const count = Math.ceil(this.list.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    const rows = this.shown.slice(first, first + count).map((item, n) => {
      const row = h(
        "div.row",
        {
          id: `row-${item.id}`,
          role: "option",
          "aria-selected": item === this.current,
          "aria-posinset": first + n + 1,
          "aria-setsize": this.shown.length,
          onclick: () => this.select(item),
        },
        this.cells((column) => column.cell(item, first + n)),
      );
      row.style.top = `${(first + n) * ROW_HEIGHT}px`;
      return row;
    });
    this.rows.replaceChildren(...(this.shown.length ? rows : [h("p.nothing", this.nothing())]));
    this.list.setAttribute("aria-activedescendant", this.current ? `row-${this.current.id}` : "");
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.shown.length) return;
    const page = Math.floor(this.list.clientHeight / ROW_HEIGHT) - 2;
    const steps = {
      ArrowDown: 1,
      j: 1,
      ArrowUp: -1,
      k: -1,
      PageDown: page,
      PageUp: -page,
      End: Infinity,
      Home: -Infinity,
    };
    if (event.key === "Enter") this.panel.focus();
    if (!(event.key in steps)) return;
    event.preventDefault();
    const position = this.shown.indexOf(this.current) + steps[event.key];
    this.select(this.shown[Math.min(Math.max(position, 0), this.shown.length - 1)]);
  }
}
