// What both pages share. Strings only ever become text nodes and attribute values, never markup.

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text", "title"]);

function h(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

// A column is [heading, row => content, class].
function table(columns, rows) {
  const line = (tag, content) =>
    h("tr", {}, columns.map((column) => h(tag, { class: column[2] ?? "" }, content(column))));
  const body = rows.map((row) => line("td", (column) => column[1](row)));
  return h("div", { class: "scroll" },
    h("table", {}, h("thead", {}, line("th", (column) => column[0])), h("tbody", {}, body)));
}

function askForToken(afterRefusal) {
  byId("login").hidden = false;
  byId("refused").hidden = !afterRefusal;
  byId("token").focus();
  return new Promise((resolve) => {
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      // A header cannot carry other characters, and no token has them.
      sessionStorage.setItem("token", byId("token").value.trim().replace(/[^ -~]/g, "?"));
      byId("login").reset();
      byId("login").hidden = true;
      resolve();
    };
  });
}

async function fetchJson(path) {
  for (;;) {
    const token = sessionStorage.getItem("token");
    const headers = token === null ? {} : { Authorization: `Bearer ${token}` };
    const reply = await fetch(path, { headers, signal: AbortSignal.timeout(10_000) });
    if (reply.ok) return reply.json();
    if (reply.status !== 401) throw new Error(`status ${reply.status}`);
    await askForToken(token !== null);
  }
}
