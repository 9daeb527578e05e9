// Requests to the server.

/** POSTs `body` (FormData, or an object as JSON), or GETs without it. Throws an Error with the response's `detail` and `status`. */
export async function sendRequest(url, body) {
  const isJson = body && !(body instanceof FormData);
  const request = isJson ? { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } } : { body };
  const response = await fetch(url, { method: body ? "POST" : "GET", ...request }).catch(() => {
    throw new Error("The server is unreachable; check that photograft serve is still running.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `Server error ${response.status}; see the server's log.` }));
  throw Object.assign(new Error(detail), { status: response.status });
}

export const fetchJson = async (url, body) => (await sendRequest(url, body)).json();

export const fetchBlob = async (url) => (await sendRequest(url)).blob();

export function createFormData(fields) {
  const formData = new FormData();
  for (const [name, value] of Object.entries(fields)) formData.append(name, value);
  return formData;
}

/** Wraps `task` so that it never runs concurrently. Calls made during a run trigger one trailing run. */
export function coalesceCalls(task) {
  let isRunning = false;
  let isPending = false;
  return async () => {
    isPending = true;
    if (isRunning) return;
    isRunning = true;
    while (isPending) {
      isPending = false;
      await task();
    }
    isRunning = false;
  };
}
