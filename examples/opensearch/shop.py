"""The shop's pages: a search with goals as tabs, and a page for each product."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from html import escape
from pathlib import Path
from string import Template
from urllib.parse import quote

from aiohttp import ClientSession, web
from search import APP, Goalstream, Json, find, search_request

PAGE_SIZE = 8
SESSION_COOKIE = "shop_session"
HERE = Path(__file__).parent
LAYOUT = Template((HERE / "layout.html").read_text(encoding="utf-8"))


@dataclass
class Shop:
    http: ClientSession
    opensearch: str
    goalstream: Goalstream
    uses_boosts: bool

    def application(self) -> web.Application:
        application = web.Application()
        application.add_routes([web.get("/", self.results), web.get("/products/{id}", self.product)])
        application.router.add_static("/static", HERE / "static")
        return application

    async def results(self, request: web.Request) -> web.Response:
        session = session_of(request)
        text = request.query.get("q", "").strip()
        if not text:
            return self.page(session, "Search", WELCOME)
        brand = request.query.get("brand", "")
        start = request.query.get("start", "")
        first = int(start) if start.isdecimal() and len(start) < 4 else 0

        engine_request = search_request(text, brand)
        if self.uses_boosts:
            engine_request = await self.goalstream.boost(engine_request, session)
        found = await find(self.http, self.opensearch, engine_request)
        hits = found["hits"]["hits"]

        goals = await self.goalstream.goals(hits, text)
        goal = next((one for one in goals if one["label"] == request.query.get("goal")), None)
        if goal:
            hits = [hit for hit in hits if hit["_id"] in goal["results"]]
        filters = {"brand": brand, "goal": goal["label"] if goal else ""}

        engine_order = [hit["_id"] for hit in hits]
        reply = None
        if not self.uses_boosts:
            context = {"session": session, "query": text, "filters": filters, "page_start": first}
            # An id that is made from the search makes a reload count as the same search.
            impression = hashlib.sha256(json.dumps(context).encode()).hexdigest()[:24]
            hits, reply = await self.goalstream.rerank(
                hits, context | {"page_size": PAGE_SIZE, "impression": impression}
            )

        # Without a recorded impression, the tracker sends the list itself.
        recorded = (
            f'data-goalstream-impression="{escape(reply["impression"])}"' if reply and "impression" in reply else ""
        )
        shown = enumerate(hits[first : first + PAGE_SIZE], first)
        rows = "".join(result_row(hit, engine_order.index(hit["_id"]) - place) for place, hit in shown)
        body = f"""
            <aside>{brand_links(request, found["aggregations"]["brands"]["buckets"], brand)}</aside>
            <section>
              {goal_tabs(request, goals, goal)}
              <p id="status" class="soft">{len(hits)} products. {self.whose_order(reply)}</p>
              <ol data-goalstream-query="{escape(text)}" data-goalstream-offset="{first}"
                  data-goalstream-filters="{escape(json.dumps(filters))}" {recorded}>{rows}</ol>
              {page_links(request, first, len(hits))}
            </section>"""
        return self.page(session, text, body, text)

    async def product(self, request: web.Request) -> web.Response:
        found = await find(self.http, self.opensearch, {"query": {"ids": {"values": [request.match_info["id"]]}}})
        if not found["hits"]["hits"]:
            raise web.HTTPNotFound
        (hit,) = found["hits"]["hits"]
        product = hit["_source"]
        body = f"""
            <article>
              <p class="soft">{escape(product["brand"])}</p>
              <h1>{escape(product["title"])}</h1>
              <p>{escape(product["description"])}.</p>
              <p class="price">${product["price"]:.2f}</p>
              <button id="add" data-id="{escape(hit["_id"])}" data-price="{product["price"]}">Add to cart</button>
              <script src="/static/cart.js"></script>
            </article>"""
        return self.page(session_of(request), product["title"], body)

    def whose_order(self, reply: Json | None) -> str:
        if self.uses_boosts:
            return "Ordered by OpenSearch, with any boosts that your session has."
        if reply is None:
            return "In OpenSearch’s order, because goalstream did not answer."
        return "Re-ranked for your session." if reply["arm"] == "goalstream" else "In OpenSearch’s order."

    def page(self, session: str, title: str, body: str, text: str = "") -> web.Response:
        values = {"title": title, "text": text, "session": session, "app": APP, "goalstream": self.goalstream.address}
        html = LAYOUT.substitute({name: escape(value) for name, value in values.items()}, body=body)
        # Unlike `no-store`, this lets Back show the page as it was, without another search.
        response = web.Response(text=html, content_type="text/html", headers={"Cache-Control": "private, no-cache"})
        response.set_cookie(SESSION_COOKIE, session, httponly=True, samesite="Lax")
        return response


WELCOME = """
    <article>
      <h1>What are you looking for?</h1>
      <p>Try <a href="/?q=mouse">mouse</a> or <a href="/?q=filter">filter</a>. Each means three things here.</p>
      <p>Open the first result and come straight back, three times. Then search again, and it has moved down.</p>
    </article>"""


def session_of(request: web.Request) -> str:
    """The back end must know the session at the first search, before the tracker has run. So the shop names it."""
    session = request.cookies.get(SESSION_COOKIE, "")
    return session if session.isalnum() else secrets.token_hex(12)


def link(request: web.Request, label: str, is_current: bool = False, **changes: str | int) -> str:
    """A link to this search with some parameters changed. `label` is HTML."""
    parameters = {**request.query, "start": 0, **changes}
    url = request.rel_url.with_query({name: value for name, value in parameters.items() if value})
    return f'<a href="{escape(str(url))}" aria-current="{str(is_current).lower()}">{label}</a>'


def result_row(hit: Json, rise: int) -> str:
    product = hit["_source"]
    move = f'<span class="up">▲ {rise}</span>' if rise > 0 else f'<span class="down">▼ {-rise}</span>' if rise else ""
    return f"""
        <li data-goalstream-result="{escape(hit["_id"])}" data-goalstream-domain="{escape(product["brand"])}">
          <h2><a href="/products/{quote(hit["_id"], safe="")}">{escape(product["title"])}</a> {move}</h2>
          <span class="price">${product["price"]:.2f}</span>
          <p data-goalstream-snippet>{escape(product["description"])}</p>
          <span class="soft">{escape(product["brand"])}</span>
        </li>"""


def goal_tabs(request: web.Request, goals: list[Json], chosen: Json | None) -> str:
    if len(goals) < 2:
        return ""
    tabs = [link(request, "All", chosen is None, goal="")]
    for goal in goals:
        # Until a query has enough clicks, its groups come from the products' text and have no share.
        share = f' <span class="soft">{goal["share"]:.0%}</span>' if "share" in goal else ""
        tabs.append(link(request, escape(goal["label"]) + share, goal is chosen, goal=goal["label"]))
    return f'<nav id="goals" aria-label="Goals">{"".join(tabs)}</nav>'


def brand_links(request: web.Request, buckets: list[Json], chosen: str) -> str:
    links = [link(request, "All brands", not chosen, brand="", goal="")]
    for bucket in buckets:
        label = f'{escape(bucket["key"])} <span class="soft">{bucket["doc_count"]}</span>'
        links.append(link(request, label, bucket["key"] == chosen, brand=bucket["key"], goal=""))
    return f'<nav id="brands" aria-label="Brands">{"".join(links)}</nav>'


def page_links(request: web.Request, first: int, total: int) -> str:
    starts = range(0, total, PAGE_SIZE) if total > PAGE_SIZE else ()
    links = [link(request, str(number), start == first, start=start) for number, start in enumerate(starts, 1)]
    return f'<nav id="pages" aria-label="Pages">{"".join(links)}</nav>'
