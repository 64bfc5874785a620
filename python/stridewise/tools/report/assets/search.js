// What a search finds. Case does not count, nor how a shape is written: 1×8, 1x8, [1, 8] and (1, 8) are equal.

const plainForm = (text) =>
  text
    .toLowerCase()
    .replace(/×|(?<=\d), ?(?=-?\d)/g, "x")
    .replaceAll("(", "[")
    .replaceAll(")", "]");

class Query {
  constructor(text) {
    this.text = text;
    this.whole = plainForm(text.trim());
    this.terms = this.whole.split(/\s+/).filter(Boolean);
  }

  isIn(words) {
    return this.terms.every((term) => words.includes(term));
  }

  isOneOf(names) {
    return this.terms.length > 0 && names.some((name) => plainForm(name) === this.whole);
  }
}

let query = new Query("");
