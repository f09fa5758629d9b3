// Preloaded into a process, this writes each name that the process looks up, and each Internet address that it
// connects or sends to, to the file that NETWORK_WATCH names. Only calls to loopback then go ahead.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <netdb.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

template <typename Function>
Function* original(Function*, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

bool note_and_allow(const char* host) {
  if (FILE* file = std::fopen(std::getenv("NETWORK_WATCH"), "a")) {
    std::fprintf(file, "%s\n", host);
    std::fclose(file);
  }
  return !std::strcmp(host, "127.0.0.1") || !std::strcmp(host, "::1") || !std::strcmp(host, "localhost");
}

bool note_and_allow(const sockaddr* address) {
  char host[INET6_ADDRSTRLEN];
  if (address && address->sa_family == AF_INET) {
    inet_ntop(AF_INET, &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, host, sizeof host);
  } else if (address && address->sa_family == AF_INET6) {
    inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, host, sizeof host);
  } else {
    return true;  // a Unix socket, or a socket that is already connected
  }
  return note_and_allow(host);
}

int refuse() {
  errno = ENETUNREACH;
  return -1;
}

}  // namespace

extern "C" int connect(int socket, const sockaddr* address, socklen_t length) {
  return note_and_allow(address) ? original(connect, "connect")(socket, address, length) : refuse();
}

extern "C" ssize_t sendto(int socket, const void* data, size_t size, int flags, const sockaddr* to, socklen_t length) {
  return note_and_allow(to) ? original(sendto, "sendto")(socket, data, size, flags, to, length) : refuse();
}

extern "C" int getaddrinfo(const char* host, const char* port, const addrinfo* hints, addrinfo** found) {
  return !host || note_and_allow(host) ? original(getaddrinfo, "getaddrinfo")(host, port, hints, found) : EAI_NONAME;
}
