// Light or dark: the system's choice, until someone makes their own.

const CHOICE = "toolrail.theme";
const root = document.documentElement;

export function restoreTheme() {
  root.dataset.theme = localStorage.getItem(CHOICE) ?? "";
}

export function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  if (wanted === system) localStorage.removeItem(CHOICE);
  else localStorage.setItem(CHOICE, wanted);
  restoreTheme();
}
