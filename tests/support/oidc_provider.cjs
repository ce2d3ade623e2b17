// The package oidc-provider on loopback, with its own sign-in pages and a new key of the given id.
const { generateKeyPairSync } = require("node:crypto");
const { createServer } = require("node:http");

const [port, kid] = process.argv.slice(2);
const groups = (user) => (user === "ann" ? ["support"] : []);
const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });

import(require.resolve("oidc-provider")).then(({ default: Provider }) => {
  const server = createServer().listen(Number(port), "127.0.0.1", () => {
    const issuer = `http://127.0.0.1:${server.address().port}`;
    const provider = new Provider(issuer, {
      clients: [{ client_id: "app", client_secret: "secret", redirect_uris: [`${issuer}/back`] }],
      jwks: { keys: [{ ...key, kid }] },
      extraTokenClaims: (_, token) => ({ groups: groups(token.accountId) }),
      features: {
        resourceIndicators: {
          defaultResource: () => "urn:pharia",
          useGrantedResource: () => true,
          getResourceServerInfo: () => ({ scope: "run", audience: "pharia", accessTokenFormat: "jwt" }),
        },
      },
    });
    server.on("request", provider.callback());
    console.log(issuer);
  });
});
