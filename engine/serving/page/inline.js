// Markdown within a line: code, emphasis and links, in one pass. All else, HTML too, is text.

import { element } from "./dom.js";

const SAFE_SCHEMES = ["http:", "https:", "mailto:"];
const MOST_OPENERS = 16; // which bounds both the search for one and the depth of the result
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|https?:\/\//g;
const TARGET = /\(<?((?:[^\s()<>]|\([^\s()]*\)){1,2000})>?(?: "[^"]{0,200}")?\)/y;
const ADDRESS = /(?:[^\s<>()[\]`*"]|\([^\s<>()]*\)){0,2000}(?:[\p{L}\p{N}/=#-]|\([^\s<>()]*\))/uy;
const WORD = /[\p{L}\p{N}]/u;

/** Strings and elements. */
export function inline(text) {
  return new Line(text).parse();
}

class Line {
  #text;
  #at = 0;
  #parts = [];
  #openers = []; // marks that may yet be closed, each with its place in `parts`, where it stands as text
  #unclosed = new Set(); // runs of backticks that do not come again

  constructor(text) {
    this.#text = text;
  }

  parse() {
    for (let found; (found = this.#match(MARK)); ) {
      const [mark] = found;
      this.#parts.push(this.#text.slice(this.#at, found.index));
      this.#at = found.index + mark.length;
      if (mark[0] === "\\") this.#parts.push(mark[1]);
      else if (mark[0] === "`") this.#code(mark);
      else if (mark[0] === "h") this.#address(mark);
      else if (mark.endsWith("[")) this.#open("[", mark);
      else if (mark === "]") this.#link();
      else this.#emphasis(mark, this.#text[found.index - 1] ?? " ", this.#text[this.#at] ?? " ");
    }
    return [...this.#parts, this.#text.slice(this.#at)].filter(Boolean);
  }

  #match(pattern) {
    pattern.lastIndex = this.#at;
    return pattern.exec(this.#text);
  }

  #open(kind, mark) {
    this.#openers.push({ kind, place: this.#parts.push(mark) - 1 });
    if (this.#openers.length > MOST_OPENERS) this.#openers.shift();
  }

  #opener(kind) {
    return this.#openers.findLast((each) => each.kind === kind);
  }

  /** Takes out what has come since the opener. */
  #since({ place }) {
    this.#openers = this.#openers.filter((each) => each.place <= place);
    return this.#parts.splice(place + 1).filter(Boolean);
  }

  #code(mark) {
    const closer = !this.#unclosed.has(mark) && this.#match(new RegExp(`(?<!\`)\`{${mark.length}}(?!\`)`, "g"));
    if (closer) {
      const code = this.#text.slice(this.#at, closer.index);
      this.#parts.push(element("code", {}, [code.replace(/^ (.+) $/, "$1")]));
      this.#at = closer.index + mark.length;
    } else {
      this.#unclosed.add(mark);
      this.#parts.push(mark);
    }
  }

  #emphasis(mark, before, after) {
    const [kind] = mark;
    const isMark = kind === "~" ? mark.length === 2 : mark.length <= 3;
    // So that snake_case and 2*3*4 stay as they are.
    const joins = (outer, inner) => (kind === "_" ? WORD.test(outer) : /^\d[\d(]$/.test(outer + inner));
    const closes = isMark && /\S/.test(before) && !joins(after, before);
    const opens = isMark && /\S/.test(after) && !joins(before, after);
    for (let opener; mark && closes && (opener = this.#opener(kind)); ) {
      const opening = this.#parts[opener.place];
      const used = Math.min(2, mark.length, opening.length);
      const inside = this.#since(opener);
      this.#parts.push(element(kind === "~" ? "del" : used === 2 ? "strong" : "em", {}, inside));
      [mark, this.#parts[opener.place]] = [mark.slice(used), opening.slice(used)];
      if (opening.length === used) this.#openers.pop();
    }
    if (mark && opens) this.#open(kind, mark);
    else this.#parts.push(mark);
  }

  /** An image becomes a link too, so that nothing is fetched unless the reader asks. */
  #link() {
    const opener = this.#opener("[");
    const target = opener && this.#match(TARGET);
    if (target && isSafe(target[1])) {
      const label = this.#since(opener);
      this.#parts[opener.place] = anchor(target[1], label.length ? label : [target[1]]);
      this.#openers = this.#openers.filter((each) => each.kind !== "["); // no link within a link
      this.#at += target[0].length;
    } else {
      this.#openers = this.#openers.filter((each) => each !== opener);
      this.#parts.push("]");
    }
  }

  #address(scheme) {
    const rest = (!this.#opener("[") && this.#match(ADDRESS)?.[0]) || "";
    const address = scheme + rest;
    this.#parts.push(isSafe(address) ? anchor(address, [address]) : address);
    this.#at += rest.length;
  }
}

function isSafe(address) {
  return URL.canParse(address) && SAFE_SCHEMES.includes(new URL(address).protocol);
}

function anchor(address, label) {
  const { href } = new URL(address);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
