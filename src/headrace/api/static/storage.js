// Keeps JSON in the browser. A name includes the page's path, since one proxy may have several servers behind it.

function store(kind) {
  const fullName = (name) => `headrace ${location.pathname} ${name}`;
  return {
    load(name) {
      try {
        return JSON.parse(window[kind].getItem(fullName(name)));
      } catch {
        return null; // The browser forbids storage.
      }
    },
    save(name, value) {
      try {
        window[kind].removeItem(fullName(name));
        if (value !== null) window[kind].setItem(fullName(name), JSON.stringify(value));
      } catch {
        // Storage is forbidden, or the value is too large. The page goes on, and a reload forgets the value.
      }
    },
  };
}

export const tabStore = store("sessionStorage");
export const deviceStore = store("localStorage");
