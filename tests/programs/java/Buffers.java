package library;

import java.nio.ByteBuffer;

/** A library that hides its off-heap memory from the application. */
public final class Buffers {
    public static ByteBuffer take(int bytes) {
        return ByteBuffer.allocateDirect(bytes);
    }
}
