// Markdown's blocks, built a line at a time as the text arrives.
//
// A finished line is read once. The unfinished one is drawn on trial and taken back when more of it comes,
// so the cost of a token does not grow with the answer.

import { element } from "./dom.js";
import { inline } from "./inline.js";

const MOST_DEPTH = 16; // of quotes and lists. A browser gives up on a tree that is thousands deep
const LONG_LINE = 1000; // characters. Beyond them, a line is read again only when it has grown by an eighth
const TAB = 4;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])[ \t]/;
const RULE = /^\s*([-*_])(?:\s*\1){2,}\s*$/;
const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^\s*(#{1,6})\s/;

export class Markdown {
  #open = []; // the quotes and list items around the latest line, outermost first
  #leaf = null; // the paragraph, code or table that the next line may continue
  #line = ""; // the unfinished one
  #tried = 0; // how much of it the trial has read
  #undo = []; // takes the trial back
  #last = null; // the element that got the latest text

  constructor(root) {
    this.root = root;
  }

  add(text) {
    if (!text) return;
    const [more, ...lines] = text.split("\n");
    this.#line += more;
    if (!lines.length && this.#tried > LONG_LINE && this.#line.length < this.#tried * 1.125) {
      if (this.#last) this.#put(this.#last, more);
      return;
    }
    this.#takeBack();
    for (const next of lines) {
      this.#read(this.#line);
      this.#line = next;
    }
    const before = [this.#open, this.#leaf];
    this.#undo = [() => ([this.#open, this.#leaf] = before)];
    this.#tried = this.#line.length;
    if (this.#line) this.#read(this.#line);
  }

  end() {
    if (this.#line) this.add("\n");
  }

  #takeBack() {
    while (this.#undo.length) this.#undo.pop()();
  }

  #put(parent, child) {
    const node = typeof child === "string" ? new Text(child) : child;
    parent.append(node);
    this.#undo.push(() => node.remove());
    return node;
  }

  #read(line) {
    let rest = line.endsWith("\r") ? line.slice(0, -1) : line;
    let depth = 0;
    for (const container of this.#open) {
      const inside = within(container, rest);
      if (inside === null) break;
      [rest, depth] = [inside, depth + 1];
    }
    const closed = this.#open[depth];
    if (closed) [this.#open, this.#leaf] = [this.#open.slice(0, depth), null];
    this.#last = null;
    if (this.#leaf?.fence) this.#readCode(rest);
    else this.#readLeaf(this.#openContainers(rest, closed));
  }

  get #parent() {
    return this.#open.at(-1)?.node ?? this.root;
  }

  /** Gives what follows their marks. An item joins the list of `sibling`, if that is of its kind. */
  #openContainers(text, sibling) {
    while (this.#open.length < MOST_DEPTH && !RULE.test(text)) {
      const [quote, item] = [QUOTE.exec(text), ITEM.exec(text)];
      if (!quote && !item) break;
      const container = quote
        ? { node: this.#put(this.#parent, element("blockquote")) }
        : this.#item(item, sibling?.list);
      [this.#open, this.#leaf, sibling] = [[...this.#open, container], null, null];
      text = text.slice((quote ?? item)[0].length);
    }
    return text;
  }

  #item([mark, number], list) {
    const tag = number ? "ol" : "ul";
    if (list?.localName !== tag) list = this.#put(this.#parent, element(tag, number ? { start: number } : {}));
    const indent = indentOf(mark);
    // Models often indent by two under "1. ", where the standard asks for three.
    return { node: this.#put(list, element("li")), list, least: indent + 2, full: indent + mark.trimStart().length };
  }

  #readCode(text) {
    const { node, fence, indent } = this.#leaf;
    const mark = text.trim();
    if (mark.startsWith(fence) && /^(`+|~+)$/.test(mark) && indentOf(text) < indent + TAB) this.#leaf = null;
    else this.#last = this.#put(node, element("span", {}, [`${dedent(text, indent)}\n`]));
  }

  #readLeaf(text) {
    const [leaf, fence, heading] = [this.#leaf, FENCE.exec(text), HEADING.exec(text)];
    this.#leaf = null;
    if (!text.trim()) return;
    if (fence) {
      const node = element("code");
      this.#put(this.#parent, element("pre", {}, [node]));
      this.#leaf = { node, fence: fence[1], indent: indentOf(text) };
    } else if (heading) {
      const title = text.slice(heading[0].length).trim().replace(/\s#+$/, "");
      this.#last = this.#put(this.#parent, element(`h${heading[1].length}`, {}, inline(title)));
    } else if (RULE.test(text)) {
      this.#put(this.#parent, element("hr"));
    } else if (leaf?.alignments && text.includes("|")) {
      this.#last = this.#put(leaf.node, row("td", text, leaf.alignments)).lastChild;
      this.#leaf = leaf;
    } else if (leaf?.text?.includes("|") && alignmentsOf(text)?.length === cellsOf(leaf.text).length) {
      this.#startTable(leaf, alignmentsOf(text));
    } else {
      const node = leaf?.text ? leaf.node : this.#put(this.#parent, element("p"));
      this.#last = this.#put(node, element("span", {}, inline(text.trim())));
      if (leaf?.text) this.#last.prepend(element("br"));
      this.#leaf = { node, text, span: this.#last };
    }
  }

  /** The paragraph's last line has turned out to be a table's head. */
  #startTable({ node: paragraph, text, span }, alignments) {
    const [parent, gone] = span.previousSibling ? [paragraph, span] : [this.#parent, paragraph];
    gone.remove();
    this.#undo.push(() => parent.append(gone));
    const [head, node] = [element("thead", {}, [row("th", text, alignments)]), element("tbody")];
    this.#put(this.#parent, element("div", { className: "table" }, [element("table", {}, [head, node])]));
    this.#leaf = { node, alignments };
  }
}

/** The line without the container's mark or indent, or null if it ends the container. */
function within(container, text) {
  if (!container.list) return QUOTE.test(text) ? text.replace(QUOTE, "") : null;
  return !text.trim() || indentOf(text) >= container.least ? dedent(text, container.full) : null;
}

function indentOf(text) {
  return /^[ \t]*/.exec(text)[0].replaceAll("\t", " ".repeat(TAB)).length;
}

function dedent(text, columns) {
  let at = 0;
  for (; columns > 0 && (text[at] === " " || text[at] === "\t"); at++) columns -= text[at] === " " ? 1 : TAB;
  return text.slice(at);
}

function cellsOf(text) {
  const cells = text.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Of the line under a table's head. Any other gives null. */
function alignmentsOf(text) {
  const cells = cellsOf(text);
  if (!cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  return cells.map((cell) => (!cell.endsWith(":") ? "" : cell.startsWith(":") ? "center" : "right"));
}

function row(tag, text, alignments) {
  const cell = (content, at) => element(tag, { className: alignments[at] ?? "" }, inline(content));
  return element("tr", {}, cellsOf(text).map(cell));
}
