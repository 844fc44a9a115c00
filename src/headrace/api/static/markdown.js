// Renders a model's Markdown. This is the only place where a string becomes HTML.

import { element, updateChildren } from "./dom.js";

// With `html` off, a tag in the text is escaped like any other character.
const markdown = window.markdownit({ html: false, linkify: true, breaks: true });
const { escapeHtml } = markdown.utils;
const { rules } = markdown.renderer;

markdown.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
markdown.linkify.set({ fuzzyLink: false }); // Otherwise a file name such as setup.py would become a link.

const openLink = (url) => `<a href="${escapeHtml(url)}" target="_blank" rel="noopener noreferrer">`;

rules.link_open = (tokens, index) => openLink(tokens[index].attrGet("href"));

// An image becomes a link. Loading it would let a prompt injection send the conversation away in the image's URL.
rules.image = (tokens, index) => {
  const url = tokens[index].attrGet("src");
  return `${openLink(url)}Image: ${escapeHtml(tokens[index].content || url)}</a>`;
};

rules.fence = rules.code_block = (tokens, index) => {
  const { info, content } = tokens[index];
  const language = `<span>${escapeHtml(info.trim().split(/\s/)[0])}</span>`;
  const caption = `<figcaption>${language}<button type="button" data-action="copy-code">Copy</button></figcaption>`;
  return `<figure>${caption}<pre tabindex="0"><code>${escapeHtml(content)}</code></pre></figure>`;
};

// The Content-Security-Policy forbids the `style` attribute in which markdown-it gives a column's alignment.
rules.th_open = rules.td_open = (tokens, index) => {
  const alignment = tokens[index].attrGet("style")?.replace("text-align:", "") ?? "left";
  return `<${tokens[index].tag} class="${alignment}">`;
};

const renderer = { createHTML: (text) => markdown.render(text) };
const policy = window.trustedTypes?.createPolicy("markdown", renderer) ?? renderer;

export function renderMarkdown(parent, text) {
  const rendered = element("div", { innerHTML: policy.createHTML(text) });
  updateChildren(parent, [...rendered.children]);
}
