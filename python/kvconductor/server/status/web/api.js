// Draws openapi.json.

const api = await fetchJson("openapi.json");
const nameOf = (schema) => schema.$ref.split("/").pop();

function typeOf(schema) {
  if (schema.$ref) return h("a", { href: `#${nameOf(schema)}` }, nameOf(schema));
  if (schema.anyOf) return schema.anyOf.map((option, index) => [index > 0 && " or ", typeOf(option)]);
  if ("const" in schema || schema.enum) return (schema.enum ?? [schema.const]).map((value) => JSON.stringify(value)).join(" or ");
  if (schema.items) return ["list of ", typeOf(schema.items)];
  if (typeof schema.additionalProperties === "object") return ["map to ", typeOf(schema.additionalProperties)];
  return schema.format === "binary" ? "bytes" : schema.type;
}

// Backticks mark code.
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

const fields = (rows) => table([
  ["Field", (row) => h("code", {}, row.name)],
  ["Type", (row) => typeOf(row.schema)],
  ["Default", (row) => (row.required ? h("b", {}, "required") : JSON.stringify(row.schema.default))],
  ["", (row) => prose(row.description ?? row.schema.description)],
], rows);

const bodies = (content = {}) => Object.entries(content).map(([mediaType, { schema }]) =>
  h("p", {}, h("code", { class: "faint" }, mediaType), " ", typeOf(schema)));

const route = (path, method, operation) => h("details", { class: "card" },
  h("summary", {}, h("code", {}, `${method.toUpperCase()} ${path}`), prose(operation.description)),
  operation.requestBody && [h("h3", {}, "Request"), bodies(operation.requestBody.content)],
  operation.parameters && [h("h3", {}, "Query string"), fields(operation.parameters)],
  table([
    ["Status", ([status]) => status],
    ["Meaning", ([, reply]) => prose(reply.description)],
    ["Body", ([, reply]) => bodies(reply.content)],
  ], Object.entries(operation.responses)));

const model = ([id, { description, properties = {}, required = [] }]) => h("section", { class: "card", id },
  h("h2", {}, id),
  h("p", { class: "faint" }, prose(description)),
  fields(Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }))));

main.append(
  h("p", {}, `${api.info.summary} Version ${api.info.version}. `, h("a", { href: "openapi.json" }, "openapi.json")),
  ...Object.entries(api.paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => route(path, method, operation))),
  ...Object.entries(api.components.schemas).map(model),
);
